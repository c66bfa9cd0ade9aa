//! Checks every instruction set's kernels against scalar arithmetic.

use super::*;
use crate::Element;

fn reduce<T: Element>(op: ReduceOp, isa: Isa, operands: &[Vec<T>]) -> Vec<T> {
    let mut result = operands[0].clone();
    let sources: Vec<_> = operands.iter().map(|operand| operand.as_ptr().cast()).collect();
    let reducer = Reducer::for_isa(T::DTYPE, op, isa).unwrap();
    // SAFETY: all vectors are equally long, and the target is none of the sources.
    unsafe { reducer.run(&sources, &[result.as_mut_ptr().cast()], result.len()) };
    result
}

/// Three operands of arbitrary bits, so with NaNs, infinities and subnormals among them.
fn random_operands<T: Element>() -> Vec<Vec<T>> {
    let mut state = 0x1234_5678_9abc_def1_u64;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        bytemuck::pod_read_unaligned(&state.to_be_bytes()[..size_of::<T>()])
    };
    (0..3).map(|_| (0..64 * 700 + 8 + 3).map(|_| next()).collect()).collect()
}

fn scalar(op: ReduceOp, values: [f32; 3]) -> f32 {
    let [a, b, c] = values;
    match op {
        _ if values.iter().any(|value| value.is_nan()) => f32::NAN,
        ReduceOp::Sum => a + b + c,
        ReduceOp::Prod => a * b * c,
        ReduceOp::Min => values.into_iter().min_by(f32::total_cmp).unwrap(),
        ReduceOp::Max => values.into_iter().max_by(f32::total_cmp).unwrap(),
        ReduceOp::Avg => (a + b + c) / 3.0,
        _ => unreachable!("{op} is not among the basic reductions"),
    }
}

fn matches_scalar_f32<T: Element>(widen: fn(T) -> f32, narrow: fn(f32) -> T) {
    let operands = random_operands::<T>();
    for &op in ReduceOp::BASIC {
        let expected: Vec<T> = (0..operands[0].len())
            .map(|index| scalar(op, [0, 1, 2].map(|rank| widen(operands[rank][index]))))
            .map(|value| narrow(if value.is_nan() { f32::from_bits(0x7fc0_0000) } else { value }))
            .collect();
        for isa in Isa::available() {
            let actual = reduce(op, isa, &operands);
            let same = bytemuck::cast_slice::<T, u8>(&actual) == bytemuck::cast_slice(&expected);
            assert!(same, "{op} of {} on {isa:?}", T::DTYPE);
        }
    }
}

#[test]
fn every_instruction_set_gives_the_bits_of_scalar_f32_arithmetic() {
    matches_scalar_f32::<f32>(|x| x, |x| x);
    matches_scalar_f32(f16::to_f32, f16::from_f32);
    matches_scalar_f32(bf16::to_f32, bf16::from_f32);
    matches_scalar_f32(|x: F8E4M3| x.to_f32(), F8E4M3::from_f32);
    matches_scalar_f32(|x: F8E5M2| x.to_f32(), F8E5M2::from_f32);
}

#[test]
fn eight_bit_sums_saturate() {
    let e4m3 = reduce(ReduceOp::Sum, Isa::best(), &vec![vec![F8E4M3::from_f32(320.0)]; 2]);
    let e5m2 = reduce(ReduceOp::Sum, Isa::best(), &vec![vec![F8E5M2::from_f32(-49152.0)]; 2]);
    assert_eq!([e4m3[0].to_f32(), e5m2[0].to_f32()], [448.0, -57344.0]);
}

#[test]
fn bitwise_reductions_ignore_the_sign() {
    let operands = [vec![-4_i16; 75], vec![0b0110; 75]];
    for isa in Isa::available() {
        assert_eq!(reduce(ReduceOp::BitAnd, isa, &operands), [0b0100; 75]);
        assert_eq!(reduce(ReduceOp::BitOr, isa, &operands), [-2; 75]);
        assert_eq!(reduce(ReduceOp::BitXor, isa, &operands), [-6; 75]);
    }
}

#[test]
fn integers_wrap() {
    for isa in Isa::available() {
        assert_eq!(reduce(ReduceOp::Sum, isa, &[vec![100_i8; 75], vec![100; 75]]), [-56; 75]);
        assert_eq!(reduce(ReduceOp::Prod, isa, &[vec![1_u64 << 63; 75], vec![2; 75]]), [0; 75]);
    }
}

#[test]
fn min_and_max_order_signed_zeros() {
    for isa in Isa::available() {
        let zeros = [vec![0.0_f64, -0.0], vec![-0.0, 0.0]];
        assert!(reduce(ReduceOp::Min, isa, &zeros).iter().all(|x| x.is_sign_negative()));
        assert!(reduce(ReduceOp::Max, isa, &zeros).iter().all(|x| x.is_sign_positive()));
    }
}
