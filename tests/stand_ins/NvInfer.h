// Stands in for TensorRT's header, with only the calls that versions 8.5 to 10 share. Nothing links.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace nvinfer1 {

struct Dims { int32_t nbDims; int64_t d[8]; };
struct Dims4 : Dims { Dims4(int64_t, int64_t, int64_t, int64_t); };
enum class TensorIOMode { kNONE, kINPUT, kOUTPUT };

struct ILogger {
  enum class Severity { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };
  virtual void log(Severity, const char*) noexcept = 0;
  virtual ~ILogger() = default;
};

struct IExecutionContext {
  bool setInputShape(const char*, const Dims&) noexcept;
  Dims getTensorShape(const char*) const noexcept;
  bool setTensorAddress(const char*, void*) noexcept;
  bool enqueueV3(cudaStream_t) noexcept;
};

struct ICudaEngine {
  int32_t getNbIOTensors() const noexcept;
  const char* getIOTensorName(int32_t) const noexcept;
  TensorIOMode getTensorIOMode(const char*) const noexcept;
  IExecutionContext* createExecutionContext() noexcept;
};

struct IRuntime { ICudaEngine* deserializeCudaEngine(const void*, size_t) noexcept; };
IRuntime* createInferRuntime(ILogger&) noexcept;

}  // namespace nvinfer1
