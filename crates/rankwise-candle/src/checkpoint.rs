//! Reads tensors, or one rank's part of them, from safetensors files.
//!
//! The files are read and not mapped, so that a rank's memory never holds more than its own part.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError};

use candle_core::{DType, Device, Tensor, Var};
use candle_nn::VarMap;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Error, Result, invalid_argument};
use crate::packed::is_packed;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A model's weights in one or more safetensors files, from which each rank loads only what it needs.
pub struct Checkpoint {
    tensors: HashMap<String, StoredTensor>,
    dtype: DType,
    device: Device,
    var_map: Option<VarMap>,
}

struct StoredTensor {
    file: Arc<OpenFile>,
    info: TensorInfo,
}

struct OpenFile {
    path: PathBuf,
    file: File,
    /// The offset at which the header ends, and from which the tensors' offsets count.
    data_start: u64,
}

impl Checkpoint {
    /// Reads the headers of the files. Floating-point tensors will be loaded as `dtype`, and all onto `device`.
    ///
    /// `dtype` must be a floating-point type that candle can compute with.
    pub fn open(paths: &[impl AsRef<Path>], dtype: DType, device: &Device) -> Result<Self> {
        if dtype.is_int() || is_packed(dtype) {
            let message = format!(
                "weights cannot be loaded as {}; use a type such as f32 or bf16",
                dtype.as_str()
            );
            return Err(invalid_argument(message).into());
        }
        let mut tensors = HashMap::new();
        for path in paths {
            let path = path.as_ref();
            for (name, stored) in read_header(path).map_err(|cause| cannot_read(path, cause))? {
                if tensors.contains_key(&name) {
                    let message =
                        format!("{} has {name}, and so has an earlier file", path.display());
                    return Err(invalid_argument(message).into());
                }
                tensors.insert(name, stored);
            }
        }
        Ok(Self { tensors, dtype, device: device.clone(), var_map: None })
    }

    /// For training: each floating-point tensor that is loaded becomes a `Var`, under its name in `var_map`.
    #[must_use]
    pub fn with_var_map(self, var_map: &VarMap) -> Self {
        Self { var_map: Some(var_map.clone()), ..self }
    }

    /// Whether there is a tensor of this name.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// The shape of the whole tensor.
    pub fn shape(&self, name: &str) -> Result<&[usize]> {
        Ok(&self.find(name)?.info.shape)
    }

    /// The whole tensor.
    pub fn load(&self, name: &str) -> Result<Tensor> {
        let stored = self.find(name)?;
        let mut bytes = vec![0; stored.len()];
        stored.read_at(0, &mut bytes)?;
        self.make_tensor(name, stored.dtype()?, &stored.info.shape, bytes)
    }

    /// The indices `range` of the tensor's dimension `dim`.
    pub fn load_shard(&self, name: &str, dim: usize, range: Range<usize>) -> Result<Tensor> {
        let stored = self.find(name)?;
        let dtype = stored.dtype()?;
        let mut shape = stored.info.shape.clone();
        if range.start > range.end || shape.get(dim).is_none_or(|&len| range.end > len) {
            let message =
                format!("{name} has the shape {shape:?}, and so no {range:?} in dimension {dim}");
            return Err(invalid_argument(message).into());
        }
        if dtype.size_in_bytes() == 0 {
            let message =
                format!("{name} holds {}, which can only be loaded whole", dtype.as_str());
            return Err(invalid_argument(message).into());
        }

        // For each index of the dimensions before `dim`, the shard has one run of bytes in the file.
        let mut bytes = Vec::new();
        if stored.len() > 0 && !range.is_empty() {
            let run_count: usize = shape[..dim].iter().product();
            let run_stride = stored.len() / run_count;
            let index_bytes = run_stride / shape[dim];
            let run_bytes = range.len() * index_bytes;
            bytes = vec![0; run_count * run_bytes];
            for (run, target) in bytes.chunks_exact_mut(run_bytes).enumerate() {
                stored.read_at(run * run_stride + range.start * index_bytes, target)?;
            }
        }
        shape[dim] = range.len();
        self.make_tensor(name, dtype, &shape, bytes)
    }

    fn find(&self, name: &str) -> Result<&StoredTensor> {
        self.tensors.get(name).ok_or_else(|| {
            let nearest =
                self.tensors.keys().min_by_key(|other| (strsim::levenshtein(name, other), *other));
            let example = match nearest {
                Some(nearest) => format!("the nearest name is {nearest}"),
                None => "it is empty".to_owned(),
            };
            invalid_argument(format!("the checkpoint has no tensor {name}; {example}")).into()
        })
    }

    fn make_tensor(
        &self,
        name: &str,
        dtype: DType,
        shape: &[usize],
        bytes: Vec<u8>,
    ) -> Result<Tensor> {
        if is_packed(dtype) {
            return Ok(Tensor::from_raw_buffer(&bytes, dtype, shape, &self.device)?);
        }
        // The conversion is on the CPU, since candle's CUDA kernels lack some types.
        let stored = if bytes.is_empty() {
            Tensor::zeros(shape, dtype, &Device::Cpu)?
        } else {
            Tensor::from_raw_buffer(&bytes, dtype, shape, &Device::Cpu)?
        };
        drop(bytes);
        if dtype.is_int() {
            return Ok(stored.to_device(&self.device)?);
        }
        let tensor = stored.to_dtype(self.dtype)?.to_device(&self.device)?;
        let Some(var_map) = &self.var_map else { return Ok(tensor) };
        let mut vars = var_map.data().lock().unwrap_or_else(PoisonError::into_inner);
        // A second `Var` would take the first one's place, which would then never be trained.
        if vars.contains_key(name) {
            let message =
                format!("the VarMap has {name} already; load it once, and share the tensor");
            return Err(invalid_argument(message).into());
        }
        let var = Var::from_tensor(&tensor)?;
        vars.insert(name.to_owned(), var.clone());
        Ok(var.into_inner())
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("tensors", &self.tensors.len()).finish_non_exhaustive()
    }
}

impl StoredTensor {
    /// Its size in bytes.
    fn len(&self) -> usize {
        self.info.data_offsets.1 - self.info.data_offsets.0
    }

    fn dtype(&self) -> Result<DType> {
        Ok(DType::try_from(self.info.dtype)?)
    }

    /// `offset` counts from the tensor's first byte.
    fn read_at(&self, offset: usize, target: &mut [u8]) -> Result<()> {
        let OpenFile { path, file, data_start } = &*self.file;
        let position = data_start + (self.info.data_offsets.0 + offset) as u64;
        file.read_exact_at(target, position).map_err(|cause| cannot_read(path, cause))
    }
}

/// A file is the length of its header, the header in JSON, and then the tensors.
fn read_header(path: &Path) -> io::Result<HashMap<String, StoredTensor>> {
    let mut file = File::open(path)?;
    let file_len = file.metadata()?.len();
    let check_len = |needed: u64| {
        if file_len < needed {
            return Err(io::Error::other("it has been cut short; download it again"));
        }
        Ok(())
    };
    let mut header_len = [0; 8];
    check_len(8)?;
    file.read_exact(&mut header_len)?;
    let header_len = u64::from_le_bytes(header_len);
    if header_len > MAX_HEADER_BYTES {
        return Err(io::Error::other("it has another format, or is only a Git LFS pointer"));
    }
    let data_start = 8 + header_len;
    check_len(data_start)?;
    let mut header = vec![0; header_len as usize];
    file.read_exact(&mut header)?;
    let metadata: Metadata = serde_json::from_slice(&header)?;
    check_len(data_start.saturating_add(metadata.data_len() as u64))?;

    let file = Arc::new(OpenFile { path: path.into(), file, data_start });
    let mut tensors = HashMap::new();
    for (name, info) in metadata.tensors() {
        tensors.insert(name, StoredTensor { file: Arc::clone(&file), info: info.clone() });
    }
    Ok(tensors)
}

fn cannot_read(path: &Path, cause: io::Error) -> Error {
    rankwise::Error::system(format!("read the safetensors file {}", path.display()), cause).into()
}
