//! What can be neither launched nor composed. A group refuses it before the launch, and stays usable.

use crate::operands::Operands;
use crate::{BackendInfo, DType, DeviceId, Error, ErrorKind, Op, OpKind, ReduceOp, Result};

impl BackendInfo {
    /// Whether a group on this backend can reduce `dtype` by `reduction` in `op`, be it with the backend's
    /// own operation or with a composed one. Any operation that only moves data takes every type.
    pub fn can_reduce(&self, op: OpKind, dtype: DType, reduction: ReduceOp) -> bool {
        if !op.reduces() || !reduction.supports(dtype) {
            return false;
        }
        if self.device_kind == DeviceId::HOST.kind() || self.implements(op, dtype, reduction) {
            return true;
        }
        if dtype == DType::Bool {
            return self.can_reduce(op, DType::U8, reduction.on_bool_bytes());
        }
        self.implements(OpKind::AllReduce, dtype, reduction)
            || self.implements(OpKind::Reduce, dtype, reduction)
    }
}

/// Fails unless a [`Composer`](super::Composer) can run `op` on the backend that `info` describes.
#[inline]
pub fn check_can_run(info: &BackendInfo, op: &Op<'_>) -> Result<()> {
    if let Op::Extension { call, .. } = op {
        return info.check_extension(call.extension, 0);
    }
    if let Op::Coalesced(calls) = op {
        return check_each(info, calls);
    }
    let kind = op.kind();
    let Operands { input, reduction, .. } = Operands::of(op);
    if !kind.reduces() || info.implements(kind, input.dtype(), reduction) {
        return Ok(());
    }
    check_can_compose(info, kind, input.dtype(), reduction)
}

#[inline(never)]
fn check_each(info: &BackendInfo, calls: &[Op<'_>]) -> Result<()> {
    calls.iter().try_for_each(|call| check_can_run(info, call))
}

#[cold]
fn check_can_compose(
    info: &BackendInfo,
    op: OpKind,
    dtype: DType,
    reduction: ReduceOp,
) -> Result<()> {
    if info.can_reduce(op, dtype, reduction) {
        return Ok(());
    }
    let usable_types = DType::ALL.iter().filter(|&&other| info.can_reduce(op, other, reduction));
    let usable_types: Vec<_> = usable_types.map(DType::to_string).collect();
    let way_out = if usable_types.is_empty() {
        "all_gather the inputs and reduce them yourself".to_owned()
    } else {
        format!("convert the buffer to one of {}", usable_types.join(", "))
    };
    let message = format!(
        "{} {} has no {reduction} of {dtype}, and rankwise cannot compute on its device; {way_out}",
        info.name, info.version
    );
    Err(Error::new(ErrorKind::Unsupported, message))
}
