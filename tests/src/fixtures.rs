//! Small values and assertions that many tests need.

use rankwise::{DeviceBuffer, Element, ProcessGroup};

/// A key-value store for a communicator that has no peers. It keeps nothing and never blocks.
#[derive(Debug)]
pub struct OneRank;

impl rankwise_backend::KeyValue for OneRank {
    fn set(&self, _: &str, _: &[u8]) -> rankwise::Result<()> {
        Ok(())
    }

    fn wait(&self, _: &str) -> rankwise::Result<Vec<u8>> {
        Ok(Vec::new())
    }
}

/// Copies `values` to a new buffer on the group's device.
pub fn buffer<T: Element>(group: &ProcessGroup, values: &[T]) -> DeviceBuffer {
    DeviceBuffer::from_slice(group.device(), values).unwrap()
}

/// Calls `grow` until the group has `size` ranks.
pub fn grow_to(mut group: ProcessGroup, size: usize) -> rankwise::Result<ProcessGroup> {
    while group.size() < size {
        match group.grow()? {
            Some(larger) => group = larger,
            None => std::thread::sleep(std::time::Duration::from_millis(5)),
        }
    }
    Ok(group)
}

/// Checks that `result` is an error of `kind` whose message holds `text`, and returns the error.
#[track_caller]
pub fn assert_error<T, E: Into<rankwise::Error>>(
    result: Result<T, E>,
    kind: rankwise::ErrorKind,
    text: &str,
) -> rankwise::Error {
    let Err(error) = result.map_err(Into::into) else { panic!("expected {kind:?} with {text:?}") };
    assert!(
        error.kind() == kind && error.to_string().contains(text),
        "expected {kind:?} with {text:?}, got {error:?}"
    );
    error
}
