// The least that two processes on one GPU need for an all-reduce through CUDA IPC: a copy, one barrier
// by stream memory operations, and a kernel.
#include <cuda.h>
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <vector>

constexpr size_t LARGEST = 64 << 20, FLAGS = 4096;
constexpr int PAIRS = 21;
struct Shared { cudaIpcMemHandle_t handle; volatile int is_ready; };

__global__ void add(float4* sum, const float4* a, const float4* b, size_t len) {
  for (size_t at = blockIdx.x * 256ull + threadIdx.x; at < len; at += gridDim.x * 256ull) {
    float4 x = a[at], y = b[at];
    sum[at] = {x.x + y.x, x.y + y.y, x.z + y.z, x.w + y.w};
  }
}

int main() {
  auto* shared = (Shared*)mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  int rank = fork() == 0;
  alarm(60);
  char* staging;
  cudaFree(0);
  if (rank == 0) {
    cudaMalloc(&staging, FLAGS + 4 * LARGEST);
    cudaMemset(staging, 0, FLAGS);
    cudaDeviceSynchronize();
    cudaIpcGetMemHandle(&shared->handle, staging);
    shared->is_ready = 1;
  } else {
    while (!shared->is_ready) usleep(100);
    cudaIpcOpenMemHandle((void**)&staging, shared->handle, cudaIpcMemLazyEnablePeerAccess);
  }
  float *input, *output;
  cudaMalloc(&input, LARGEST);
  cudaMalloc(&output, LARGEST);
  cudaMemcpy(input, std::vector<float>(LARGEST / 4, rank + 1.f).data(), LARGEST, cudaMemcpyHostToDevice);
  cudaDeviceSynchronize();
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);

  unsigned step = 0;
  for (size_t bytes : {size_t(1) << 10, size_t(1) << 20, LARGEST}) {
    std::vector<double> times;
    for (int pair = 0; pair < PAIRS; pair++) {
      auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < 2; call++) {
        char* slot = staging + FLAGS + (++step & 1) * 2 * LARGEST;
        cudaMemcpyAsync(slot + rank * LARGEST, input, bytes, cudaMemcpyDeviceToDevice, stream);
        cuStreamWriteValue32(stream, CUdeviceptr(staging + rank * 128), step, 0);
        cuStreamWaitValue32(stream, CUdeviceptr(staging + (1 - rank) * 128), step, CU_STREAM_WAIT_VALUE_GEQ);
        add<<<1056, 256, 0, stream>>>((float4*)output, (float4*)slot, (float4*)(slot + LARGEST), bytes / 16);
        cudaStreamSynchronize(stream);
      }
      times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / 2);
    }
    std::sort(times.begin(), times.end());
    float last = 0;
    cudaMemcpy(&last, output + bytes / 4 - 1, 4, cudaMemcpyDeviceToHost);
    if (last != 3) return 1;
    if (rank == 0) printf("{\"bytes\": %zu, \"median_us\": %.1f}\n", bytes, times[PAIRS / 2]);
  }
  int status = 0;
  if (rank == 0) wait(&status);
  return status != 0;
}
