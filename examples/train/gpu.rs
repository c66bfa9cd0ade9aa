//! The model in GPU memory.

use std::sync::Arc;

use cudarc::driver::{CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;

use crate::Result;
use crate::model::{BYTES, Replica, WEIGHTS, Window, range_of};

pub struct Gpu {
    stream: Arc<CudaStream>,
    forward_backward: CudaFunction,
    adam: CudaFunction,
    weights: CudaSlice<f32>,
    gradient: CudaSlice<f32>,
    momentum: CudaSlice<f32>,
    variance: CudaSlice<f32>,
}

fn blocks(count: usize) -> LaunchConfig {
    LaunchConfig {
        grid_dim: (count as u32, 1, 1),
        block_dim: (BYTES as u32, 1, 1),
        shared_mem_bytes: 0,
    }
}

impl Gpu {
    pub fn new(stream: &Arc<CudaStream>, weights: &[f32]) -> Result<Self> {
        let module = stream.context().load_module(Ptx::from_src(include_str!("kernels.ptx")))?;
        Ok(Self {
            stream: Arc::clone(stream),
            forward_backward: module.load_function("forward_backward")?,
            adam: module.load_function("adam")?,
            weights: stream.clone_htod(weights)?,
            gradient: stream.alloc_zeros(WEIGHTS)?,
            momentum: stream.alloc_zeros(WEIGHTS)?,
            variance: stream.alloc_zeros(WEIGHTS)?,
        })
    }

    /// Adds to the gradient, and returns each window's loss.
    fn pass(&mut self, windows: &[Window], scale: f32) -> Result<CudaSlice<f32>> {
        let bytes = self.stream.clone_htod(windows.as_flattened())?;
        let mut losses = self.stream.alloc_zeros(windows.len())?;
        let mut kernel = self.stream.launch_builder(&self.forward_backward);
        kernel.arg(&self.weights).arg(&bytes).arg(&mut losses).arg(&mut self.gradient).arg(&scale);
        // SAFETY: the arguments match those of `forward_backward` in `kernels.cu`. Each block reads one
        // window and writes one loss, and there are as many blocks as windows.
        unsafe { kernel.launch(blocks(windows.len())) }?;
        Ok(losses)
    }
}

impl Replica for Gpu {
    fn backward(&mut self, windows: &[Window], scale: f32) -> Result<()> {
        self.stream.memset_zeros(&mut self.gradient)?;
        if !windows.is_empty() {
            self.pass(windows, scale)?;
        }
        Ok(())
    }

    fn gradient(&mut self, parameter: usize) -> impl rankwise::BufferMut {
        self.gradient.slice_mut(range_of(parameter))
    }

    fn update(&mut self, rate: f32) -> Result<()> {
        let mut kernel = self.stream.launch_builder(&self.adam);
        kernel.arg(&mut self.weights).arg(&self.gradient);
        kernel.arg(&mut self.momentum).arg(&mut self.variance).arg(&rate);
        // SAFETY: the arguments match those of `adam` in `kernels.cu`. Each thread accesses one element
        // of each slice, and there are `WEIGHTS` of both.
        unsafe { kernel.launch(blocks(WEIGHTS / BYTES)) }?;
        Ok(())
    }

    fn loss(&mut self, windows: &[Window]) -> Result<f64> {
        let losses = self.pass(windows, 0.0)?;
        Ok(self.stream.clone_dtoh(&losses)?.into_iter().map(f64::from).sum())
    }

    fn weights(&self) -> Result<Vec<f32>> {
        Ok(self.stream.clone_dtoh(&self.weights)?)
    }
}
