// What runs the model. The build has one of engine_onnxruntime.cpp and engine_tensorrt.cpp.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace vitedge {

struct EngineSettings {
  std::string folder;
  int height, width;
  int threads;           // 0 leaves it to the engine
  std::string switches;  // ONNX Runtime's session settings to turn on, parted by spaces
};

struct EngineOutputs {
  std::vector<float> values;
  std::vector<float> novelty;  // empty unless the model rejects unknown images
  std::vector<float> map;      // empty unless the model finds defects
  int map_rows = 0;

  std::vector<float>& named(const std::string& name) {
    return name == "novelty" ? novelty : name == "map" ? map : values;
  }
};

class Engine {
 public:
  virtual ~Engine() = default;
  // The pixels are height x width x RGB.
  virtual EngineOutputs run(const std::uint8_t* pixels) = 0;
};

std::unique_ptr<Engine> open_engine(const EngineSettings& settings);

}  // namespace vitedge
