#include "framing.h"

#include <algorithm>
#include <opencv2/imgproc.hpp>
#include <stdexcept>

#include "resize.h"

namespace vitedge {
namespace {

cv::Size height_and_width(const cv::FileNode& sides) { return {int(sides[1]), int(sides[0])}; }

}  // namespace

Framing::Framing(const cv::FileNode& settings)
    : size_(height_and_width(settings["size"])),
      resize_(height_and_width(settings["resize"])),
      mode_(settings["mode"].string()),
      filter_(settings["filter"].string()),
      bar_margin_(settings["bar_margin"].string()),
      floor_crop_(int(settings["floor_crop"])),
      floors_side_(int(settings["floors_side"])),
      pads_first_(int(settings["pads_first"])),
      bits_(settings["bits"]) {
  settings["roi"] >> roi_;
  settings["padding"] >> padding_;
}

cv::Mat Framing::apply(const cv::Mat& frame) const {
  const bool is_integer = frame.depth() == CV_8U || frame.depth() == CV_16U;
  if (frame.empty() || !is_integer || frame.channels() == 2 || frame.channels() > 4)
    throw std::invalid_argument("A frame must be BGR, BGRA or grey, of 8 or 16 bits.");
  cv::Mat part = eight_bit(frame(region(frame.size())));
  if (pads_first_) part = between_bars(part);
  const cv::Mat resized = resize(part, resized_size(part.size()), filter_);
  cv::Mat rgb;
  cv::cvtColor(resized, rgb, resized.channels() == 1 ? cv::COLOR_GRAY2RGB : cv::COLOR_BGR2RGB, 3);
  const cv::Point corner(margin(rgb.cols, size_.width), margin(rgb.rows, size_.height));
  const cv::Rect kept = cv::Rect(corner, size_) & cv::Rect({}, rgb.size());
  cv::Mat framed(size_, CV_8UC3, cv::Scalar(padding_[0], padding_[1], padding_[2]));
  rgb(kept).copyTo(framed(kept - corner));
  return framed;
}

cv::Rect2d Framing::seen(cv::Size frame) const {
  cv::Rect part = region(frame);
  if (pads_first_) {
    const cv::Size spare = bars(part.size());
    part = part - cv::Point(first_bar(spare.width), first_bar(spare.height)) + spare;
  }
  const cv::Size resized = resized_size(part.size());
  const double across = double(part.width) / resized.width;
  const double down = double(part.height) / resized.height;
  return {part.x + across * margin(resized.width, size_.width),
          part.y + down * margin(resized.height, size_.height), across * size_.width,
          down * size_.height};
}

cv::Mat Framing::eight_bit(const cv::Mat& frame) const {
  if (frame.depth() == CV_8U) return frame;
  const double most = cv::norm(frame, cv::NORM_INF), full = (1 << (bits_ ? bits_ : 16)) - 1;
  if (most > full || (!bits_ && most > 0 && most < 1 << 12))
    throw std::invalid_argument("A frame does not fill the bits that the model was made for.");
  cv::Mat scaled;
  frame.convertTo(scaled, CV_8U, 255 / full);
  return scaled;
}

// It is in shares of the frame if no value is above 1, and else in pixels.
cv::Rect Framing::region(cv::Size frame) const {
  const bool in_shares = *std::max_element(roi_.begin(), roi_.end()) <= 1;
  const double across = in_shares ? frame.width : 1, down = in_shares ? frame.height : 1;
  const int right = cvRound((roi_[0] + roi_[2]) * across);
  const int bottom = cvRound((roi_[1] + roi_[3]) * down);
  if (right > frame.width || bottom > frame.height)
    throw std::invalid_argument("A frame is too small to hold the region of interest.");
  const int left = std::min(cvRound(roi_[0] * across), frame.width - 1);
  const int top = std::min(cvRound(roi_[1] * down), frame.height - 1);
  return {left, top, std::max(right - left, 1), std::max(bottom - top, 1)};
}

cv::Size Framing::resized_size(cv::Size region) const {
  if (mode_ == "squash" || pads_first_) return resize_;
  if (floors_side_)
    return {std::clamp(region.width * resize_.height / region.height, 1, resize_.width),
            std::clamp(region.height * resize_.width / region.width, 1, resize_.height)};
  const double across = double(region.width) / resize_.width;
  const double down = double(region.height) / resize_.height;
  if (mode_ == "contain" || resize_.width != resize_.height) {
    const double ratio = mode_ == "contain" ? std::max(across, down) : std::min(across, down);
    return {std::max(cvRound(region.width / ratio), 1),
            std::max(cvRound(region.height / ratio), 1)};
  }
  const int side = resize_.width, shorter = std::min(region.width, region.height);
  return {side * region.width / shorter, side * region.height / shorter};
}

// How much the crop cuts off before it starts. Below zero, that is padded.
int Framing::margin(int have, int want) const {
  if (have < want) return -first_bar(want - have);
  return floor_crop_ ? (have - want) / 2 : cvRound((have - want) / 2.0);
}

int Framing::first_bar(int spare) const {
  if (bar_margin_ == "none") return 0;
  return bar_margin_ == "round" ? cvRound(spare / 2.0) : spare / 2;
}

// What gives it the shape of the input, at its own scale.
cv::Size Framing::bars(cv::Size part) const {
  const int width = cvRound(double(part.height) * resize_.width / resize_.height);
  const int height = cvRound(double(part.width) * resize_.height / resize_.width);
  return {std::max(width - part.width, 0), std::max(height - part.height, 0)};
}

cv::Mat Framing::between_bars(const cv::Mat& part) const {
  const int across = bars(part.size()).width, down = bars(part.size()).height;
  cv::Mat padded = part;
  if (part.channels() == 1) cv::cvtColor(part, padded, cv::COLOR_GRAY2BGR);
  const int left = first_bar(across), top = first_bar(down);
  cv::copyMakeBorder(padded, padded, top, down - top, left, across - left,
                     cv::BORDER_CONSTANT | cv::BORDER_ISOLATED,
                     cv::Scalar(padding_[2], padding_[1], padding_[0]));
  return padded;
}

}  // namespace vitedge
