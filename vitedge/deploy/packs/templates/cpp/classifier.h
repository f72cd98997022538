// Classifying frames with the model in a pack.
#pragma once

#include <memory>
#include <opencv2/core.hpp>
#include <optional>
#include <string>
#include <vector>

#include "engine.h"
#include "framing.h"

namespace vitedge {

struct Answer {
  int index = -1;
  std::string label;
  float score = 0;  // its chance
};

// The likeliest class. An embedding model, an anomaly model and a segmenter have none.
struct Prediction : Answer {
  std::vector<float> outputs;  // the logits, the embedding, or the anomaly score
  // The labels to act on, likeliest first: that class, or each that reaches its threshold.
  std::vector<Answer> answers;
  std::optional<bool> passed;  // if the model has a pass/reject threshold
  std::optional<bool> known;   // false for a blank or unknown image, which never passes
  std::optional<float> novelty;
  // Of an anomaly model: the score of each patch, as floats. It covers the model's input.
  cv::Mat map;
  // Of a segmenter: the class of each of the frame's pixels, or 255 where the model does not look.
  // Its answers are then the classes that it found, and their scores the shares that they cover.
  cv::Mat classes;
};

class Classifier {
 public:
  // With 0 threads the engine chooses.
  explicit Classifier(const std::string& folder, int threads = 0);

  // The frame is BGR, BGRA or grey, of 8 or 16 bits and of any size.
  Prediction predict(const cv::Mat& frame);
  Prediction predict_file(const std::string& path);
  // Throws unless the pack's pictures get their stored answers. Gives the relative error.
  double self_test();
  const std::vector<std::string>& labels() const { return labels_; }

 private:
  void read_one_class(Prediction& found) const;
  void read_labels(Prediction& found) const;
  void read_pixels(Prediction& found, cv::Size frame) const;

  std::string folder_;
  cv::FileStorage settings_;
  Framing framing_;
  std::string kind_;
  std::vector<std::string> labels_;
  std::vector<float> thresholds_;
  int ok_index_;
  double ok_threshold_;
  bool rejects_unknown_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace vitedge
