#include <onnxruntime_cxx_api.h>

#include <array>
#include <filesystem>
#include <sstream>

#include "engine.h"

namespace vitedge {
namespace {

Ort::SessionOptions options_for(const EngineSettings& settings) {
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(settings.threads);
  // Workers that spin on after a run would take cores from the camera.
  std::istringstream switches("session.force_spinning_stop " + settings.switches);
  for (std::string name; switches >> name;) options.AddConfigEntry(name.c_str(), "1");
  return options;
}

Ort::Env quiet_environment() {
  Ort::Env environment(ORT_LOGGING_LEVEL_ERROR, "classifier");
  environment.DisableTelemetryEvents();
  return environment;
}

std::vector<float> values_of(const Ort::Value& tensor) {
  const float* first = tensor.GetTensorData<float>();
  return {first, first + tensor.GetTensorTypeAndShapeInfo().GetElementCount()};
}

class OnnxRuntime : public Engine {
 public:
  explicit OnnxRuntime(const EngineSettings& settings)
      : shape_{1, settings.height, settings.width, 3},
        session_(environment_, (std::filesystem::path(settings.folder) / "model.onnx").c_str(),
                 options_for(settings)) {
    Ort::AllocatorWithDefaultOptions allocator;
    for (size_t at = 0; at < session_.GetOutputCount(); ++at)
      outputs_.emplace_back(session_.GetOutputNameAllocated(at, allocator).get());
  }

  EngineOutputs run(const std::uint8_t* pixels) override {
    const char* input_name = "pixels";
    std::vector<const char*> names;
    for (const auto& name : outputs_) names.push_back(name.c_str());
    auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    auto input = Ort::Value::CreateTensor(memory, const_cast<std::uint8_t*>(pixels),
                                          shape_[1] * shape_[2] * 3, shape_.data(), shape_.size());
    auto found = session_.Run({}, &input_name, &input, 1, names.data(), names.size());
    EngineOutputs outputs;
    for (size_t at = 0; at < found.size(); ++at) {
      outputs.named(outputs_[at]) = values_of(found[at]);
      const auto shape = found[at].GetTensorTypeAndShapeInfo().GetShape();
      if (shape.size() == 4) outputs.map_rows = int(shape[2]);
    }
    return outputs;
  }

 private:
  std::array<std::int64_t, 4> shape_;
  Ort::Env environment_ = quiet_environment();
  Ort::Session session_;
  std::vector<std::string> outputs_;
};

}  // namespace

std::unique_ptr<Engine> open_engine(const EngineSettings& settings) {
  return std::make_unique<OnnxRuntime>(settings);
}

}  // namespace vitedge
