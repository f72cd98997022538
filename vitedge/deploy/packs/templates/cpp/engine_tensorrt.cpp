// For TensorRT 8.5 and later. It loads the model.plan that build_engine.sh makes.
#include <NvInfer.h>
#include <NvInferPlugin.h>
#include <cuda_runtime_api.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <stdexcept>

#include "engine.h"

namespace vitedge {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

struct Logger : nvinfer1::ILogger {
  void log(Severity severity, const char* text) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << "TensorRT: " << text << '\n';
  }
};

using GpuMemory = std::unique_ptr<void, decltype(&cudaFree)>;
using Stream = std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)>;

GpuMemory allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return {memory, cudaFree};
}

Stream new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  return {stream, cudaStreamDestroy};
}

struct Output {
  std::string name;
  size_t count;
  GpuMemory memory;
};

class TensorRT : public Engine {
 public:
  explicit TensorRT(const EngineSettings& settings)
      : pixel_bytes_(size_t{3} * settings.height * settings.width),
        pixels_(allocate(pixel_bytes_)) {
    load(settings.folder + "/model.plan");
    if (!context_->setInputShape("pixels", nvinfer1::Dims4(1, settings.height, settings.width, 3)))
      throw std::runtime_error("model.plan is of another model. Run build_engine.sh again.");
    context_->setTensorAddress("pixels", pixels_.get());
    for (int at = 0; at < engine_->getNbIOTensors(); ++at) {
      const char* name = engine_->getIOTensorName(at);
      if (engine_->getTensorIOMode(name) != nvinfer1::TensorIOMode::kOUTPUT) continue;
      const nvinfer1::Dims shape = context_->getTensorShape(name);
      size_t count = 1;
      for (int axis = 1; axis < shape.nbDims; ++axis) count *= shape.d[axis];
      if (shape.nbDims == 4) map_rows_ = int(shape.d[2]);
      outputs_.push_back({name, count, allocate(count * sizeof(float))});
      context_->setTensorAddress(name, outputs_.back().memory.get());
    }
  }

  EngineOutputs run(const std::uint8_t* pixels) override {
    cudaStream_t stream = stream_.get();
    check(cudaMemcpyAsync(pixels_.get(), pixels, pixel_bytes_, cudaMemcpyHostToDevice, stream));
    if (!context_->enqueueV3(stream)) throw std::runtime_error("TensorRT could not run the model.");
    EngineOutputs found;
    found.map_rows = map_rows_;
    for (const Output& output : outputs_) {
      std::vector<float>& values = found.named(output.name);
      values.resize(output.count);
      check(cudaMemcpyAsync(values.data(), output.memory.get(), output.count * sizeof(float),
                            cudaMemcpyDeviceToHost, stream));
    }
    check(cudaStreamSynchronize(stream));
    return found;
  }

 private:
  void load(const std::string& path) {
    static Logger logger;  // TensorRT keeps using the first that it is given
    std::ifstream file(path, std::ios::binary);
    const std::vector<char> plan(std::istreambuf_iterator<char>(file), {});
    initLibNvInferPlugins(&logger, "");  // TensorRT 8 builds a group norm as a plugin
    runtime_.reset(nvinfer1::createInferRuntime(logger));
    if (runtime_ && !plan.empty())
      engine_.reset(runtime_->deserializeCudaEngine(plan.data(), plan.size()));
    if (engine_) context_.reset(engine_->createExecutionContext());
    if (!context_) throw std::runtime_error(path + " does not load. Run build_engine.sh here.");
  }

  size_t pixel_bytes_;
  GpuMemory pixels_;
  std::vector<Output> outputs_;
  int map_rows_ = 0;
  Stream stream_ = new_stream();
  // Each of these must outlive the next.
  std::unique_ptr<nvinfer1::IRuntime> runtime_;
  std::unique_ptr<nvinfer1::ICudaEngine> engine_;
  std::unique_ptr<nvinfer1::IExecutionContext> context_;
};

}  // namespace

std::unique_ptr<Engine> open_engine(const EngineSettings& settings) {
  return std::make_unique<TensorRT>(settings);
}

}  // namespace vitedge
