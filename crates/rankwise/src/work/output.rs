//! What a piece of work will hand back, while a device may still be using it.

use std::any::Any;
use std::sync::Arc;

use rankwise_backend::Result;

use crate::memory::{Device, Event};
use crate::op::{IntoBuffers, RankInfo, Request};
use crate::util::panic::catch_panic;

/// A value of the type that the `Work` names.
pub(super) type AnyValue = Box<dyn Any + Send>;

/// The closure of a `Work::map`.
pub(super) type Conversion = Box<dyn FnOnce(AnyValue) -> AnyValue + Send>;

/// A request that owns its buffers. It is boxed before its launch, which keeps a buffer that is
/// stored inline, such as an array, at one address.
pub(crate) trait OwnedRequest: Request + Send {
    fn into_value(self: Box<Self>) -> AnyValue;
}

impl<R: Request + IntoBuffers<Buffers: Send + 'static> + Send> OwnedRequest for R {
    fn into_value(self: Box<Self>) -> AnyValue {
        Box::new(self.into_buffers())
    }
}

pub(super) struct Output {
    source: Source,
    /// They are applied in this order when the output is taken.
    conversions: Vec<Conversion>,
}

enum Source {
    Value(AnyValue),
    Buffers(LaunchedBuffers),
    /// It is taken as a `Vec<AnyValue>`.
    List(Vec<Output>),
}

/// The buffers of an operation that was launched.
pub(super) struct LaunchedBuffers {
    pub request: Box<dyn OwnedRequest>,
    pub group: RankInfo,
    /// The operation's end, if it was queued on a device.
    pub end: Option<Arc<Event>>,
}

impl Output {
    fn new(source: Source) -> Self {
        Self { source, conversions: Vec::new() }
    }

    pub fn value(value: AnyValue) -> Self {
        Self::new(Source::Value(value))
    }

    pub fn buffers(buffers: LaunchedBuffers) -> Self {
        Self::new(Source::Buffers(buffers))
    }

    pub fn list(outputs: Vec<Self>) -> Self {
        Self::new(Source::List(outputs))
    }

    pub fn add_conversion(&mut self, conversion: Conversion) {
        self.conversions.push(conversion);
    }

    /// Makes each buffer's owner stream wait for its operation. The stream of `device` does already.
    pub fn order_owner_streams(&mut self, device: &Device) -> Result<()> {
        match &mut self.source {
            Source::Value(_) => Ok(()),
            Source::Buffers(buffers) => buffers.order_owner_streams(device),
            Source::List(outputs) => {
                outputs.iter_mut().try_for_each(|output| output.order_owner_streams(device))
            }
        }
    }

    /// Calls [`Buffer::follow`](crate::Buffer::follow) on the buffers that are on `device`, and returns
    /// whether all of them could.
    pub fn follow(&mut self, device: &Device) -> Result<bool> {
        match &mut self.source {
            Source::Buffers(buffers)
                if !device.is_host() && device.id() == buffers.group.device =>
            {
                buffers.request.follow(device)
            }
            Source::Value(_) | Source::Buffers(_) => Ok(true),
            Source::List(outputs) => {
                for output in outputs {
                    if !output.follow(device)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
        }
    }

    pub fn into_value(self) -> Result<AnyValue> {
        let mut value: AnyValue = match self.source {
            Source::Value(value) => value,
            Source::Buffers(buffers) => buffers.request.into_value(),
            Source::List(outputs) => {
                Box::new(outputs.into_iter().map(Self::into_value).collect::<Result<Vec<_>>>()?)
            }
        };
        for convert in self.conversions {
            value = catch_panic("a continuation", || convert(value))?;
        }
        Ok(value)
    }
}

impl LaunchedBuffers {
    fn order_owner_streams(&mut self, device: &Device) -> Result<()> {
        let Some(end) = &self.end else { return Ok(()) };
        // For any other device, the host has waited for the operation.
        if device.id() != self.group.device {
            return Ok(());
        }
        // The waits are queued while the buffers are borrowed, so a buffer that tracks its own uses
        // counts them as one.
        let mut waited = Ok(());
        self.request.with_validated(&self.group, &mut |op| {
            let mut others = op.owner_streams().filter(|&owner| owner != device.stream());
            waited = others.try_for_each(|owner| end.stream_wait(owner));
            Ok(())
        })?;
        waited
    }
}
