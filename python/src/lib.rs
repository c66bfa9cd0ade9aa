//! `rankwise._native`, the module that the Python package calls. `rankwise/_native.pyi` describes it.
//!
//! It knows nothing of PyTorch: a tensor arrives as an address and a length, and a stream as its handle. It
//! trusts both, so it is private to the package.

mod backend;
mod blocking;
mod buffer;
mod call;
mod group;
mod op;
mod store;
mod work;

#[pyo3::pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use crate::{
        backend::{Backend, Device},
        buffer::Buffer,
        call::Call,
        group::Group,
        op::Op,
        store::Store,
        work::Work,
    };

    #[pymodule_export]
    const MAX_COALESCED_CALLS: usize = rankwise::__private::MAX_COALESCED_CALLS;
}
