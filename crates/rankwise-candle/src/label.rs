//! Checked labels, through which ranks compare what rankwise does not know of a tensor.

use candle_core::DType;
use rankwise::{CommBackend, ProcessGroup};
use rankwise_util::hash;

use crate::packed::is_packed;

/// The labels of coalesced calls are replaced by their hash if they are longer together.
const MAX_JOINED_BYTES: usize = 200;

/// What one call adds to its handle's checked label.
#[derive(Clone, Debug, Default)]
pub(crate) struct Label(Vec<String>);

impl Label {
    /// A vector has no label, so it matches a plain buffer on another rank.
    pub fn of_tensor(dims: &[usize], dtype: DType) -> Self {
        let dims = significant(dims);
        Self::of_dtype(dtype).and_if(dims.len() > 1, || format!("shape {dims:?}"))
    }

    /// For a call in which the ranks may have any number of rows, of the shape `row_dims`.
    pub fn of_rows(row_dims: &[usize], dtype: DType) -> Self {
        let dims = significant(row_dims);
        Self::of_dtype(dtype).and_if(!dims.is_empty(), || format!("rows of shape {dims:?}"))
    }

    /// For a call that divides a tensor of the shape `dims` along `dim`.
    pub fn along(self, dims: &[usize], dim: usize) -> Self {
        let dim = significant(&dims[..dim]).len();
        self.and_if(dim > 0, || format!("along dimension {dim}"))
    }

    /// One label for coalesced calls.
    pub fn joined<'a>(labels: impl Iterator<Item = &'a Self>) -> Self {
        let mut parts = Vec::new();
        for (index, label) in labels.enumerate() {
            if let Some(text) = label.text() {
                parts.push(format!("call {}: {text}", index + 1));
            }
        }
        if parts.iter().map(String::len).sum::<usize>() <= MAX_JOINED_BYTES {
            return Self(parts);
        }
        Self(vec![format!("shapes with the hash {:x}", hash::of_text(&parts.concat()))])
    }

    pub fn on_group<B: CommBackend>(&self, group: &ProcessGroup<B>) -> ProcessGroup<B> {
        self.text().map_or_else(|| group.clone(), |text| group.__with_checked_detail(&text))
    }

    /// rankwise sees an MX type as `u8`.
    fn of_dtype(dtype: DType) -> Self {
        Self::default().and_if(is_packed(dtype), || dtype.as_str().to_owned())
    }

    fn and_if(mut self, condition: bool, part: impl FnOnce() -> String) -> Self {
        if condition {
            self.0.push(part());
        }
        self
    }

    fn text(&self) -> Option<String> {
        (!self.0.is_empty()).then(|| self.0.join(", "))
    }
}

/// Dimensions of size 1 are left out, since they do not change which elements meet.
fn significant(dims: &[usize]) -> Vec<usize> {
    dims.iter().copied().filter(|&len| len != 1).collect()
}
