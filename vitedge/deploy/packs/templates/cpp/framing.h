// How a frame becomes the model's input: a region of it is resized, and then cropped or padded.
#pragma once

#include <opencv2/core.hpp>
#include <string>
#include <vector>

namespace vitedge {

class Framing {
 public:
  explicit Framing(const cv::FileNode& settings);
  cv::Size size() const { return size_; }
  // From BGR, BGRA or grey to 8-bit RGB at size().
  cv::Mat apply(const cv::Mat& frame) const;
  // Where the model's input lies in a frame. It may be smaller than the region, or larger.
  cv::Rect2d seen(cv::Size frame) const;
  cv::Rect region(cv::Size frame) const;

 private:
  cv::Mat eight_bit(const cv::Mat& frame) const;
  cv::Size bars(cv::Size part) const;
  cv::Size resized_size(cv::Size region) const;
  int margin(int have, int want) const;
  int first_bar(int spare) const;
  cv::Mat between_bars(const cv::Mat& part) const;

  cv::Size size_, resize_;
  std::string mode_, filter_, bar_margin_;
  bool floor_crop_, floors_side_, pads_first_;
  int bits_;  // that a 16-bit frame fills, or 0 if that is not known
  std::vector<double> roi_, padding_;
};

}  // namespace vitedge
