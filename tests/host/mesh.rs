//! Meshes with named dimensions.

use rankwise::ErrorKind::{InvalidArgument, Mismatch};
use rankwise::ReduceOp::Sum;
use rankwise::Shm;
use rankwise_tests::{assert_error, threads};

#[test]
fn each_dimension_has_the_ranks_that_differ_only_in_it() {
    threads(Shm::default(), 6, |group| {
        let rank = group.rank();
        // A second mesh of the same names gets groups of its own.
        for _ in 0..2 {
            let mesh = group.mesh(&[("dp", 2), ("pp", 1), ("tp", 3)]).unwrap();
            let members = |name| {
                let along = mesh.group(name).unwrap();
                assert_eq!(along.all_gather_value(&rank).unwrap(), along.members());
                along.members().to_vec()
            };
            assert_eq!(members("dp"), [rank % 3, rank % 3 + 3]);
            assert_eq!(members("pp"), [rank]);
            assert_eq!(members("tp"), [[0, 1, 2], [3, 4, 5]][rank / 3]);
            assert_error(mesh.group("ep"), InvalidArgument, r#"it has ["dp", "pp", "tp"]"#);
            mesh.destroy().unwrap();
        }
        group.destroy().unwrap();
    });
}

#[test]
fn an_error_names_the_dimension() {
    threads(Shm::default(), 2, |group| {
        let mesh = group.mesh(&[("dp", 1), ("tp", 2)]).unwrap();
        let result = mesh.group("tp").unwrap().all_reduce(&mut vec![0_u8; group.rank()], Sum);
        assert_error(result, Mismatch, "/tp [0,1]");
    });
}

#[test]
fn ranks_with_different_meshes_get_a_mismatch() {
    threads(Shm::default(), 2, |group| {
        let dimensions = [[("dp", 2), ("tp", 1)], [("dp", 1), ("tp", 2)]][group.rank()];
        let error = assert_error(group.mesh(&dimensions), Mismatch, "dp=2, tp=1");
        assert!(
            error.message().contains("dp=1, tp=2") && error.message().contains("mesh.rs"),
            "{error}"
        );
    });
}

#[test]
fn a_bad_mesh_leaves_the_group_usable() {
    threads(Shm::default(), 2, |group| {
        let cases: [(&[(&str, usize)], &str); 7] = [
            (&[], "at least one dimension"),
            (&[("dp", 2), ("tp", 2)], "dp=2, tp=2 must multiply to the group's size, which is 2"),
            (&[("dp", 0)], "must multiply"),
            (&[("dp", usize::MAX / 2 + 2), ("tp", 2)], "must multiply"),
            (&[("dp", 2), ("dp", 1)], "listed twice"),
            (&[("", 2)], "cannot name a dimension"),
            (&[("a/b", 2)], "cannot name a dimension"),
        ];
        for (dimensions, text) in cases {
            let error = assert_error(group.mesh(dimensions), InvalidArgument, text);
            assert!(error.message().starts_with(&format!("mesh at {}:", file!())), "{error}");
        }
        group.barrier().unwrap();
    });
}
