//! serde values, which travel as byte strings.
//!
//! They are encoded as CBOR. Unlike JSON it has NaN and map keys of any type, and unlike the formats
//! that omit field names it can read untagged enums and flattened structs.

use std::any::type_name;

use rankwise_backend::{CommBackend, Error, ErrorKind, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::ProcessGroup;
use crate::util::error::invalid_argument;

/// # Values
///
/// These block the host. A rank that cannot read a value as its `T` gets a
/// [`Mismatch`](ErrorKind::Mismatch), and the group stays usable. As in JSON, `Some(None)` arrives as `None`.
impl<B: CommBackend> ProcessGroup<B> {
    /// Returns the root's `value`. The other ranks' is ignored, and may be `None`.
    ///
    /// ```
    /// use rankwise::Device;
    ///
    /// rankwise::local(2, |_| Ok(Device::host()), |group| {
    ///     let prompts = (group.rank() == 0).then(|| vec!["Hello".to_owned()]);
    ///     assert_eq!(group.broadcast_value(prompts.as_ref(), 0)?, ["Hello"]);
    ///     Ok(())
    /// })?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "broadcast_object_list")]
    pub fn broadcast_value<T: Serialize + DeserializeOwned>(
        &self,
        value: Option<&T>,
        root: usize,
    ) -> Result<T> {
        let call = self.handle.options.call();
        let add_context = |error| call.add_context("broadcast_value", error);
        let own = match value {
            _ if self.rank() != root => Vec::new(),
            Some(value) => encode(value).map_err(add_context)?,
            None => return Err(add_context(invalid_argument("the root must give a value"))),
        };
        let bytes = self.broadcast_bytes(&own, root)?;
        decode(&bytes, self.members()[root]).map_err(add_context)
    }

    /// Returns every rank's `value`, in rank order.
    #[track_caller]
    #[doc(alias = "all_gather_object")]
    pub fn all_gather_value<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        let call = self.handle.options.call();
        let add_context = |error| call.add_context("all_gather_value", error);
        let all = self.all_gather_bytes(&encode(value).map_err(add_context)?)?;
        let mut values = Vec::new();
        for (bytes, &sender) in all.iter().zip(self.members()) {
            values.push(decode(bytes, sender).map_err(add_context)?);
        }
        Ok(values)
    }
}

fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes)
        .map_err(|cause| invalid_argument(format!("the value cannot be serialised: {cause}")))?;
    Ok(bytes)
}

/// `sender` is a rank of the job. The error blames no rank, since either end may have the wrong type.
fn decode<T: DeserializeOwned>(bytes: &[u8], sender: usize) -> Result<T> {
    ciborium::from_reader(bytes).map_err(|cause| {
        // ciborium displays its errors in their debug form.
        let cause = match cause {
            ciborium::de::Error::Semantic(_, text) => text,
            other => other.to_string(),
        };
        let message = format!(
            "the value of rank {sender} cannot be read as a {}; all ranks must use one type: {cause}",
            type_name::<T>()
        );
        Error::new(ErrorKind::Mismatch, message)
    })
}
