//! The reduction loop, compiled once for each instruction set.

use super::arithmetic::{Number, Operator, Stored};

/// The loop for one element type, reduction and instruction set. It has the arguments and the safety
/// conditions of `Reducer::run`.
pub(super) type Kernel = unsafe fn(sources: &[*const u8], targets: &[*mut u8], len: usize);

/// An instruction set. Values come only from [`Isa::available`], so this processor has each of them.
#[derive(Clone, Copy, Debug)]
pub(super) enum Isa {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
}

impl Isa {
    /// The instruction sets that this processor has, from the narrowest vectors to the widest.
    pub(super) fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
            let has_avx512 = is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl");
            if has_avx512 {
                return vec![Self::Baseline, Self::Avx2, Self::Avx512];
            }
            return vec![Self::Baseline, Self::Avx2];
        }
        vec![Self::Baseline]
    }

    #[inline]
    pub(super) fn best() -> Self {
        static BEST: std::sync::OnceLock<Isa> = std::sync::OnceLock::new();
        *BEST.get_or_init(|| Self::available().pop().unwrap_or(Self::Baseline))
    }

    pub(super) fn kernel<T: Stored, Op: Operator<T::Wide>>(self) -> Kernel {
        match self {
            Self::Baseline => run::<T, Op, false>,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => run_avx2::<T, Op>,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => run_avx512::<T, Op>,
        }
    }
}

/// # Safety
/// The pointers meet the conditions of `Reducer::run`, and the processor has the enabled features.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,f16c")]
unsafe fn run_avx2<T: Stored, Op: Operator<T::Wide>>(
    sources: &[*const u8],
    targets: &[*mut u8],
    len: usize,
) {
    // SAFETY: the caller promises valid pointers, and a processor with F16C among its features.
    unsafe { run::<T, Op, true>(sources, targets, len) }
}

/// # Safety
/// The pointers meet the conditions of `Reducer::run`, and the processor has the enabled features.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512bw,avx512dq,avx512vl,f16c")]
unsafe fn run_avx512<T: Stored, Op: Operator<T::Wide>>(
    sources: &[*const u8],
    targets: &[*mut u8],
    len: usize,
) {
    // SAFETY: the caller promises valid pointers, and a processor with F16C among its features.
    unsafe { run::<T, Op, true>(sources, targets, len) }
}

/// The body of every kernel. It is inlined into each, so that it is vectorised with that kernel's
/// features.
///
/// # Safety
/// The pointers meet the conditions of `Reducer::run`. If `F16C` is true, the processor has that feature.
#[inline(always)]
unsafe fn run<T: Stored, Op: Operator<T::Wide>, const F16C: bool>(
    sources: &[*const u8],
    targets: &[*mut u8],
    len: usize,
) {
    // SAFETY: the caller promises valid pointers, and F16C if it is set. Each pass starts where the
    // one before stopped, which is at most `len`.
    unsafe {
        let done = reduce_blocks::<T, Op, 64, F16C>(sources, targets, 0, len);
        let done = reduce_blocks::<T, Op, 8, F16C>(sources, targets, done, len);
        reduce_blocks::<T, Op, 1, F16C>(sources, targets, done, len);
    }
}

/// Reduces whole blocks of `N` elements from `at` on, and returns where it stopped.
///
/// A block stays in registers until all sources are read, so a target may be one of them.
///
/// # Safety
/// The caller meets the conditions of [`run`], and `at` is at most `len`.
#[inline(always)]
unsafe fn reduce_blocks<T: Stored, Op: Operator<T::Wide>, const N: usize, const F16C: bool>(
    sources: &[*const u8],
    targets: &[*mut u8],
    mut at: usize,
    len: usize,
) -> usize {
    let Some((first, rest)) = sources.split_first() else { return len };
    while len - at >= N {
        // SAFETY: the loop's condition keeps elements `at..at + N` within every buffer, and the
        // caller sets `F16C` only if the processor has it.
        unsafe {
            let mut total = T::widen::<N, F16C>(load(*first, at));
            for source in rest {
                let next = T::widen::<N, F16C>(load(*source, at));
                for index in 0..N {
                    total[index] = Op::combine(total[index], next[index]);
                }
            }
            for value in &mut total {
                *value = Op::finish(*value, sources.len()).canonical();
            }
            let result = T::narrow::<N, F16C>(total);
            for target in targets {
                target.cast::<T>().add(at).cast::<[T; N]>().write_unaligned(result);
            }
        }
        at += N;
    }
    at
}

/// # Safety
/// `buffer` holds the elements `at..at + N`.
#[inline(always)]
unsafe fn load<T, const N: usize>(buffer: *const u8, at: usize) -> [T; N] {
    // SAFETY: the caller keeps `at..at + N` within the buffer.
    unsafe { buffer.cast::<T>().add(at).cast::<[T; N]>().read_unaligned() }
}
