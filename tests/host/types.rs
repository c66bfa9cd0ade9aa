//! The element types and reductions beyond the basic ones, as an application writes them.

use rankwise::ErrorKind::{InvalidArgument, Mismatch, NotANumber};
use rankwise::ReduceOp::{BitAnd, BitOr, BitXor, Max, PreMulSum, Prod, Sum};
use rankwise::{AnyBackend, CommBackend, DType, Device, DeviceBuffer, F8E5M2, ProcessGroup, Shm};
use rankwise_tests::{assert_error, plugin, threads};

/// One backend that has all types, and one that has only transfers of the basic ones.
fn backends() -> [AnyBackend; 2] {
    [AnyBackend::new(Shm::default()), AnyBackend::open(Some(plugin("acme").as_ref())).unwrap()]
}

#[test]
fn a_lone_value_is_a_buffer() {
    threads(Shm::default(), 3, |group| {
        let mut tokens = group.rank() + 1;
        group.all_reduce(&mut tokens, Sum).unwrap();
        assert_eq!(tokens, 6);
        let mut ranks = [0_usize; 3];
        group.all_gather(&group.rank(), &mut ranks).unwrap();
        assert_eq!(ranks, [0, 1, 2]);
        assert_eq!(group.start().all_reduce(group.rank() as f64, Max).unwrap().wait(), Ok(2.0));
    });
}

#[test]
fn bools_reduce_as_in_pytorch() {
    for backend in backends() {
        threads(backend, 2, |group| {
            let own = [[false, false, true, true], [false, true, false, true]][group.rank()];
            let any = [false, true, true, true];
            let all = [false, false, false, true];
            let one = [false, true, true, false];
            for (op, expected) in
                [(Sum, any), (BitOr, any), (Prod, all), (BitAnd, all), (BitXor, one)]
            {
                let mut flags = own;
                group.all_reduce(&mut flags, op).unwrap();
                assert_eq!(flags, expected, "{op}");
            }
        });
    }
}

#[test]
fn any_byte_that_arrives_becomes_a_valid_bool() {
    threads(Shm::default(), 2, |group| {
        let mut raw = DeviceBuffer::zeroed(group.device(), DType::Bool, 3).unwrap();
        raw.write_bytes(&[0, 7, 255]).unwrap();
        let mut flags = raw.to_vec::<bool>().unwrap();
        if group.rank() == 0 {
            group.send(&raw, 1).unwrap();
        } else {
            flags.fill(false);
            group.recv(&mut flags, 0).unwrap();
        }
        assert_eq!(bytemuck::cast_slice::<bool, u8>(&flags), [0, 1, 1]);
    });
}

#[test]
fn types_that_go_as_bytes_are_still_compared() {
    for backend in backends() {
        threads(backend, 2, |group| {
            let result = match group.rank() {
                0 => group.broadcast(&mut [1_i16; 4], 0),
                _ => group.broadcast(&mut [1_u16; 4], 0),
            };
            assert_error(result.and_then(|()| group.destroy()), Mismatch, "u16[4]");
        });
    }
}

#[test]
fn a_premultiplied_sum_leaves_the_other_ranks_buffers_alone() {
    for backend in backends() {
        threads(backend, 2, |group| {
            let weighted = group.with_premul_factor([3.0, 0.25][group.rank()]);
            let mut values = vec![8.0_f32; 1500];
            weighted.reduce(&mut values, PreMulSum, 1).unwrap();
            assert_eq!(values, [[8.0, 26.0][group.rank()]; 1500]);

            let mut plain = 1.0_f32;
            weighted.all_reduce(&mut plain, Sum).unwrap();
            group.all_reduce(&mut plain, PreMulSum).unwrap();
            assert_eq!(plain, 4.0, "only a premultiplied sum on that handle has the factor");

            let child = weighted.split(Some(0), 0).unwrap().unwrap();
            child.all_reduce(&mut plain, PreMulSum).unwrap();
            assert_eq!(plain, 13.0);
        });
    }
}

#[test]
fn an_undefined_reduction_is_refused() {
    threads(Shm::default(), 1, |group| {
        assert_error(
            group.all_reduce(&mut 1.0_f32, BitOr),
            InvalidArgument,
            "needs an integer type",
        );
        assert_error(group.all_reduce(&mut 1_i32, PreMulSum), InvalidArgument, "multiply first");
        group.barrier().unwrap();
    });
}

#[test]
fn the_check_for_nans_knows_every_nan_of_eight_bits() {
    for bits in [0x7d, 0x7e, 0x7f, 0xff] {
        let group = ProcessGroup::builder(Device::host()).check_nan(true).build().unwrap();
        let mut values = [0x7c, bits].map(F8E5M2::from_bits);
        assert_error(group.all_reduce(&mut values, Sum), NotANumber, "at index 1");
    }
}
