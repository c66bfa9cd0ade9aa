//! Loading shards from safetensors files, and what is refused.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::VarMap;
use rankwise::ErrorKind::{InvalidArgument, System};
use rankwise_candle::{
    Checkpoint, ColumnParallelLinear, Result, RowParallelLinear, VocabParallelEmbedding,
};
use rankwise_tests::assert_error;

use crate::{alone, assert_same, group_result, input_for_rank};

const CPU: &Device = &Device::Cpu;

fn save(folder: &Path, file: &str, tensors: &[(&str, Tensor)]) -> Result<PathBuf> {
    let path = folder.join(file);
    candle_core::safetensors::save(&tensors.iter().cloned().collect::<HashMap<_, _>>(), &path)?;
    Ok(path)
}

#[test]
fn a_shard_is_the_same_part_of_the_whole_tensor() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let whole = input_for_rank(0, (3, 4, 5), CPU)?;
    let files = [
        save(folder.path(), "a", &[("floats", whole.to_dtype(DType::BF16)?)])?,
        save(folder.path(), "b", &[("ids", whole.to_dtype(DType::I64)?)])?,
    ];
    let checkpoint = Checkpoint::open(&files, DType::F32, CPU)?;
    for (name, dtype) in [("floats", DType::F32), ("ids", DType::I64)] {
        assert_same(&checkpoint.load(name)?, &whole);
        for dim in 0..3 {
            for range in [0..1, 1..3, 2..2] {
                let shard = checkpoint.load_shard(name, dim, range.clone())?;
                assert_eq!(shard.dtype(), dtype);
                assert_same(&shard, &whole.narrow(dim, range.start, range.len())?);
            }
        }
    }
    Ok(())
}

#[test]
fn a_bad_file_is_named() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = save(folder.path(), "weights", &[("w", Tensor::ones(64, DType::F32, CPU)?)])?;
    let open = |paths: &[&Path]| group_result(Checkpoint::open(paths, DType::F32, CPU));
    assert_error(open(&[&path, &path]), InvalidArgument, "so has an earlier file");
    assert_error(open(&[Path::new("absent")]), System, "safetensors file absent");
    let as_integers = group_result(Checkpoint::open(&[&path], DType::U32, CPU));
    assert_error(as_integers, InvalidArgument, "cannot be loaded as u32");
    let good = std::fs::read(&path).unwrap();
    let cases: [(&[u8], &str); 4] = [
        (&good[..good.len() - 1], "download it again"),
        (&good[..20], "weights: it has been cut short"),
        (b"", "weights: it has been cut short"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ];
    for (contents, text) in cases {
        std::fs::write(&path, contents).unwrap();
        assert_error(open(&[&path]), System, text);
    }
    Ok(())
}

#[test]
fn what_does_not_fit_is_refused() -> Result<()> {
    fn refused<T: std::fmt::Debug>(result: Result<T>, text: &str) {
        assert_error(group_result(result), InvalidArgument, text);
    }
    let folder = tempfile::tempdir().unwrap();
    let ones = |shape: &[usize]| Tensor::ones(shape, DType::F32, CPU);
    let tensors =
        [("a.weight", ones(&[6, 4])?), ("a.bias", ones(&[4])?), ("b.weight", ones(&[4])?)];
    let path = save(folder.path(), "weights", &tensors)?;
    let checkpoint = Checkpoint::open(&[path], DType::F32, CPU)?;
    let group = &alone(CPU)?;
    refused(checkpoint.load("b.weights"), "no tensor b.weights; the nearest name is b.weight");
    refused(checkpoint.load_shard("a.weight", 1, 2..5), "no 2..5 in dimension 1");
    refused(checkpoint.load_shard("a.weight", 2, 0..1), "in dimension 2");
    refused(ColumnParallelLinear::load(group, &checkpoint, "a", 4), "blocks of 4");
    refused(ColumnParallelLinear::load(group, &checkpoint, "a", 0), "blocks of 0");
    refused(RowParallelLinear::load(group, &checkpoint, "a", 1), "outputs by inputs");
    refused(RowParallelLinear::load(group, &checkpoint, "b", 1), "no matrix");

    let checkpoint = checkpoint.with_var_map(&VarMap::new());
    let embedding = VocabParallelEmbedding::load(group, &checkpoint, "a")?;
    refused(checkpoint.load("a.weight"), "share the tensor");
    for id in [6_i64, -1] {
        let result = embedding.forward(&Tensor::new(&[0, id], CPU)?);
        refused(result.map_err(Into::into), "not in the vocabulary of 6");
    }
    Ok(())
}

#[test]
fn a_bad_input_names_its_layer_and_line() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path =
        save(folder.path(), "weights", &[("a.weight", Tensor::ones((6, 4), DType::F32, CPU)?)])?;
    let checkpoint = Checkpoint::open(&[path], DType::F32, CPU)?;
    let group = &alone(CPU)?;
    let embedding = VocabParallelEmbedding::load(group, &checkpoint, "a")?;
    let input = Tensor::ones((2, 5), DType::F32, CPU)?;
    let cases = [
        (ColumnParallelLinear::load(group, &checkpoint, "a", 1)?.forward(&input), "must be 4"),
        (RowParallelLinear::load(group, &checkpoint, "a", 1)?.forward(&input), "same blocks"),
        (embedding.logits(&input).map_err(Into::into), "the input is [2, 5]"),
        (embedding.forward(&input), "must be integers"),
        (embedding.forward(&Tensor::new(&[6_u32], CPU)?), "not in the vocabulary"),
    ];
    for (result, text) in cases {
        let error = assert_error(group_result(result.map_err(Into::into)), InvalidArgument, text);
        assert!(error.message().starts_with(&format!("layer a at {}:", file!())), "{error}");
    }
    Ok(())
}
