#include "classifier.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <fstream>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <stdexcept>

namespace vitedge {
namespace {

using Floats = std::vector<float>;
constexpr float kMaxKnownNovelty = 1;
constexpr int kNoClass = 255;
constexpr int kColourAsDeepAsStored = cv::IMREAD_COLOR | cv::IMREAD_ANYDEPTH;

std::ifstream opened(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(path + " cannot be read. Give the folder of the whole pack.");
  return file;
}

cv::FileStorage read_settings(const std::string& folder) {
  std::ifstream file = opened(folder + "/settings.json");
  const std::string text(std::istreambuf_iterator<char>(file), {});
  return {text, cv::FileStorage::READ | cv::FileStorage::MEMORY};
}

double log_sum_exp(const std::vector<float>& logits) {
  const double most = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (float logit : logits) sum += std::exp(logit - most);
  return most + std::log(sum);
}

Floats read_floats(const std::string& path, size_t count) {
  Floats values(count);
  opened(path).read(reinterpret_cast<char*>(values.data()), count * sizeof(float));
  return values;
}

// Relative to what is stored. A lone value may well be near 0, where no error would be small.
double error(const Floats& found, const Floats& stored) {
  const double least = stored.size() == 1 ? 1 : 1e-9;
  return cv::norm(found, stored) / std::max(cv::norm(stored), least);
}

// A near tie inside the model can fall either way on one picture. A fault shows on them all.
double require_median(std::vector<double> errors, double allowed, const char* what) {
  std::sort(errors.begin(), errors.end());
  const double median = errors.at(errors.size() / 2);
  if (median <= allowed) return median;
  throw std::runtime_error(cv::format(
      "The self-test failed: the %s are %.0f%% from the stored ones, and %.0f%% is allowed.", what,
      100 * median, 100 * allowed));
}

}  // namespace

Classifier::Classifier(const std::string& folder, int threads)
    : folder_(folder),
      settings_(read_settings(folder)),
      framing_(settings_.root()),
      kind_(settings_["output_kind"].string()),
      ok_index_(settings_["ok_index"]),
      ok_threshold_(settings_["ok_threshold"]),
      rejects_unknown_(int(settings_["rejects_unknown"])) {
  std::ifstream names = opened(folder + "/labels.txt");
  for (std::string name; std::getline(names, name);)
    labels_.push_back(name.substr(0, name.find('\r')));
  settings_["thresholds"] >> thresholds_;
  thresholds_.resize(labels_.size(), thresholds_.at(0));
  const cv::Size size = framing_.size();
  engine_ = open_engine(
      {folder, size.height, size.width, threads, settings_["session_switches"].string()});
}

Prediction Classifier::predict(const cv::Mat& frame) {
  EngineOutputs outputs = engine_->run(framing_.apply(frame).data);
  Prediction found;
  found.outputs = std::move(outputs.values);
  if (!cv::checkRange(found.outputs))
    throw std::runtime_error("The model gives values that are not finite. Run the self-test.");
  const bool has_classes = kind_ != "embedding" && kind_ != "anomaly";
  const size_t cells = size_t(int(settings_["grid"][0])) * int(settings_["grid"][1]);
  if (has_classes && found.outputs.size() + (kind_ == "binary") != cells * labels_.size())
    throw std::runtime_error("labels.txt does not have a line for each of the model's classes.");
  if (outputs.novelty.empty() == rejects_unknown_)
    throw std::runtime_error("The model is not that of this pack. Build or copy it again.");
  if (kind_ == "multi-label") read_labels(found);
  if (kind_ == "classes" || kind_ == "binary") read_one_class(found);
  if (kind_ == "segmentation") read_pixels(found, frame.size());
  if (kind_ == "anomaly") {
    found.map = cv::Mat(outputs.map, true).reshape(1, outputs.map_rows);
    found.passed = -found.outputs[0] > ok_threshold_;
  }
  if (rejects_unknown_) {
    found.novelty = outputs.novelty[0];
    found.known = *found.novelty <= kMaxKnownNovelty;
    if (found.passed) found.passed = *found.passed && *found.known;
  }
  return found;
}

Prediction Classifier::predict_file(const std::string& path) {
  const cv::Mat image =
      std::ifstream(path) ? cv::imread(path, kColourAsDeepAsStored) : cv::Mat();
  if (image.empty()) throw std::runtime_error(path + " cannot be read as an image.");
  return predict(image);
}

void Classifier::read_one_class(Prediction& found) const {
  std::vector<float> logits = found.outputs;
  if (kind_ == "binary") logits = {-logits[0] / 2, logits[0] / 2};
  found.index = int(std::max_element(logits.begin(), logits.end()) - logits.begin());
  found.label = labels_[found.index];
  found.score = float(std::exp(logits[found.index] - log_sum_exp(logits)));
  found.answers = {Answer(found)};
  if (ok_index_ < 0) return;
  const float ok = logits.at(ok_index_);
  logits.erase(logits.begin() + ok_index_);
  found.passed = found.index == ok_index_ && ok - log_sum_exp(logits) > ok_threshold_;
}

void Classifier::read_labels(Prediction& found) const {
  std::vector<int> order;
  cv::sortIdx(found.outputs, order, cv::SORT_DESCENDING);
  for (int index : order) {
    const Answer answer{index, labels_[index], 1 / (1 + std::exp(-found.outputs[index]))};
    if (index == order[0]) static_cast<Answer&>(found) = answer;
    if (answer.score >= thresholds_[index]) found.answers.push_back(answer);
  }
}

// The logits are enlarged bilinearly before their argmax.
void Classifier::read_pixels(Prediction& found, cv::Size frame) const {
  const int rows = settings_["grid"][0], columns = settings_["grid"][1];
  const cv::Rect2d seen = framing_.seen(frame);
  const cv::Point start(seen.tl()), end(seen.br());
  const cv::Rect part = framing_.region(frame) & cv::Rect(start, end);
  const double across = columns / seen.width, down = rows / seen.height;
  const cv::Matx23d to_grid(across, 0, (part.x + 0.5 - seen.x) * across - 0.5, 0, down,
                            (part.y + 0.5 - seen.y) * down - 0.5);
  found.classes = cv::Mat(frame, CV_8U, cv::Scalar(kNoClass));
  cv::Mat best(part.size(), CV_32F, cv::Scalar(-FLT_MAX)), own;
  for (size_t index = 0; index < labels_.size(); ++index) {
    const cv::Mat logits(rows, columns, CV_32F, &found.outputs[index * rows * columns]);
    cv::warpAffine(logits, own, to_grid, part.size(), cv::INTER_LINEAR | cv::WARP_INVERSE_MAP,
                   cv::BORDER_REPLICATE);
    found.classes(part).setTo(double(index), own > best);
    cv::max(best, own, best);
  }
  for (int index = 0; index < int(labels_.size()); ++index) {
    const float share = float(cv::countNonZero(found.classes == index)) / float(frame.area());
    if (share > 0) found.answers.push_back({index, labels_[index], share});
  }
  std::stable_sort(found.answers.begin(), found.answers.end(),
                   [](const Answer& one, const Answer& other) { return one.score > other.score; });
}

double Classifier::self_test() {
  const std::string folder = folder_ + "/self_test/";
  const int count = settings_["self_test_images"];
  const auto novelties = rejects_unknown_ ? read_floats(folder + "novelty.f32", count) : Floats();
  std::vector<double> errors, novelty_errors;
  for (int number = 0; number < count; ++number) {
    const std::string stem = folder + std::to_string(number);
    const Prediction found = predict_file(stem + ".png");
    const Floats values = found.map.empty() ? found.outputs : Floats(found.map.reshape(1, 1));
    errors.push_back(error(values, read_floats(stem + ".logits.f32", values.size())));
    if (found.novelty) novelty_errors.push_back(error({*found.novelty}, {novelties[number]}));
  }
  const double median = require_median(errors, settings_["self_test_tolerance"], "outputs");
  if (rejects_unknown_) require_median(novelty_errors, settings_["novelty_tolerance"], "novelties");
  return median;
}

}  // namespace vitedge
