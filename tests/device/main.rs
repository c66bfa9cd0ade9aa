//! Groups on devices: the simulated accelerator, a stand-in for NCCL, and real NCCL on a real GPU.

mod capabilities;
mod continuations;
mod cuda;
mod cuda_endings;
mod cuda_graphs;
mod cuda_ipc;
mod cuda_ipc_registered;
mod cuda_links;
mod cuda_streams;
mod ddp;
mod failed_launches;
mod gpu_choice;
mod hooked;
mod nccl_builds;
mod nccl_config;
mod nccl_loading;
mod nccl_memory;
mod nccl_stand_in;
mod nccl_teardown;
mod ncclx;
mod pytorch;
mod replay;
mod stream_order;
mod watchdog;
