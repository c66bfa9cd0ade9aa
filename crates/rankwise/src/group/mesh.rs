//! A group's ranks as a grid with named dimensions, and a group along each.

use std::fmt;

use rankwise_backend::{AnyBackend, CommBackend, Result};

use super::derive::SplitArguments;
use super::{GroupHandle, ProcessGroup};
use crate::util::error::invalid_argument;

/// A dimension's name becomes part of a group's, and so of store keys and of the names of dump files.
const MAX_NAME_BYTES: usize = 32;

/// This rank's groups in a grid of ranks, one for each dimension; from [`ProcessGroup::mesh`].
#[doc(alias = "DeviceMesh", alias = "MPI_Cart_sub")]
pub struct Mesh<B: CommBackend = AnyBackend> {
    dimensions: Vec<Dimension<B>>,
}

struct Dimension<B: CommBackend> {
    name: String,
    group: ProcessGroup<B>,
}

impl<B: CommBackend> ProcessGroup<B> {
    /// Arranges the ranks in a grid with these names and sizes, and makes a group along each dimension. All
    /// ranks call this, with the same list.
    ///
    /// Neighbouring ranks differ in the last dimension, so put there the one that communicates most.
    /// A name has up to 32 ASCII letters, digits, `_` and `-`.
    ///
    /// ```
    /// use rankwise::Device;
    ///
    /// rankwise::local(4, |_| Ok(Device::host()), |group| {
    ///     let mesh = group.mesh(&[("dp", 2), ("tp", 2)])?;
    ///     if group.rank() == 3 {
    ///         assert_eq!(mesh.group("dp")?.members(), [1, 3]);
    ///         assert_eq!(mesh.group("tp")?.name(), "world/tp [2,3]");
    ///     }
    ///     mesh.destroy()
    /// })?;
    /// # Ok::<(), rankwise::Error>(())
    /// ```
    #[track_caller]
    #[doc(alias = "init_device_mesh", alias = "MPI_Cart_create")]
    pub fn mesh(&self, dimensions: &[(&str, usize)]) -> Result<Mesh<B>> {
        let handles = self.handle.split_into_mesh(dimensions)?;
        let mut mesh = Mesh { dimensions: Vec::new() };
        for (&(name, _), handle) in dimensions.iter().zip(handles) {
            mesh.dimensions.push(Dimension { name: name.into(), group: Self::new(handle) });
        }
        Ok(mesh)
    }
}

impl<B: CommBackend> Mesh<B> {
    /// The group of the ranks that differ from this one only in `dimension`. Its `rank` is this rank's
    /// coordinate there.
    pub fn group(&self, dimension: &str) -> Result<&ProcessGroup<B>> {
        if let Some(found) = self.dimensions.iter().find(|one| one.name == dimension) {
            return Ok(&found.group);
        }
        let names: Vec<_> = self.dimensions.iter().map(|one| &one.name).collect();
        Err(invalid_argument(format!("the mesh has no dimension {dimension:?}; it has {names:?}")))
    }

    /// [Destroys](ProcessGroup::destroy) each of its groups, even if one fails, and returns the first error.
    #[track_caller]
    pub fn destroy(&self) -> Result<()> {
        let mut result = Ok(());
        for dimension in &self.dimensions {
            result = result.and(dimension.group.destroy());
        }
        result
    }
}

impl<B: CommBackend> fmt::Debug for Mesh<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.dimensions.iter().map(|one| (&one.name, &one.group))).finish()
    }
}

impl GroupHandle {
    /// Returns this rank's group along each dimension.
    #[track_caller]
    fn split_into_mesh(&self, dimensions: &[(&str, usize)]) -> Result<Vec<Self>> {
        let group = self.comm.rank_info;
        // A closure does not inherit `#[track_caller]`, so the line is taken outside it.
        let call = self.options.call();
        check_dimensions(dimensions, group.size)
            .map_err(|error| call.add_context("mesh", error))?;
        let mut parent = self.clone();
        parent.options.add_checked_detail(&describe(dimensions));

        let mut handles = Vec::new();
        let mut stride = group.size;
        for &(name, size) in dimensions {
            stride /= size;
            let coordinate = group.rank / stride % size;
            let first_member = group.rank - coordinate * stride;
            let arguments = SplitArguments { color: Some(first_member), key: coordinate };
            // A rank with a colour always gets a group.
            handles.extend(parent.split(arguments, Some(name))?);
        }
        Ok(handles)
    }
}

fn check_dimensions(dimensions: &[(&str, usize)], group_size: usize) -> Result<()> {
    if dimensions.is_empty() {
        return Err(invalid_argument("a mesh needs at least one dimension"));
    }
    let mut product = 1_usize;
    for (index, &(name, size)) in dimensions.iter().enumerate() {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err(invalid_argument(format!(
                "{name:?} cannot name a dimension; use 1 to {MAX_NAME_BYTES} ASCII letters, digits, _ and -"
            )));
        }
        if dimensions[..index].iter().any(|&(earlier, _)| earlier == name) {
            return Err(invalid_argument(format!("the dimension {name:?} is listed twice")));
        }
        product = product.saturating_mul(size);
    }
    if product != group_size {
        return Err(invalid_argument(format!(
            "the sizes {} must multiply to the group's size, which is {group_size}",
            describe(dimensions)
        )));
    }
    Ok(())
}

/// Such as `dp=2, tp=4`.
fn describe(dimensions: &[(&str, usize)]) -> String {
    let parts: Vec<_> = dimensions.iter().map(|(name, size)| format!("{name}={size}")).collect();
    parts.join(", ")
}
