// The filters that a model may have been scored with: Pillow's, "fast", and OpenCV's.
#pragma once

#include <opencv2/core.hpp>
#include <string>

namespace vitedge {

// Of an 8-bit image.
cv::Mat resize(const cv::Mat& image, cv::Size size, const std::string& filter);

}  // namespace vitedge
