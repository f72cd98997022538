#include "resize.h"

#include <algorithm>
#include <cmath>
#include <opencv2/imgproc.hpp>
#include <vector>

namespace vitedge {
namespace {

double sinc(double x) { return x == 0 ? 1 : std::sin(CV_PI * x) / (CV_PI * x); }

// A filter's weight at x pixels from its centre.
double kernel(const std::string& filter, double x) {
  if (filter == "box") return x > -0.5 && x <= 0.5;
  x = std::abs(x);
  if (filter == "lanczos") return x < 3 ? sinc(x) * sinc(x / 3) : 0;
  if (filter == "hamming") return x < 1 ? sinc(x) * (0.54 + 0.46 * std::cos(CV_PI * x)) : 0;
  if (filter != "bicubic") return std::max(1 - x, 0.0);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

// Each new row is a weighted sum of whole rows, which the compiler vectorises. The filter widens as
// the image shrinks, so that no pixel is skipped.
cv::Mat with_rows(const cv::Mat& image, int rows, const std::string& filter) {
  if (rows == image.rows) return image;
  cv::Mat resized(rows, image.cols, image.type());
  const double step = double(image.rows) / rows, width = std::max(step, 1.0);
  std::vector<float> sums(image.cols * image.channels());
  double centre = step / 2;
  for (int row = 0; row < rows; ++row, centre += step) {
    if (filter == "nearest") {
      image.row(int(centre)).copyTo(resized.row(row));
      continue;
    }
    std::fill(sums.begin(), sums.end(), 0);
    double total = 0;
    const int end = std::min(int(centre + 3 * width) + 1, image.rows);
    for (int from = std::max(int(centre - 3 * width), 0); from < end; ++from) {
      const float weight = float(kernel(filter, (from + 0.5 - (row + 0.5) * step) / width));
      const uchar* levels = image.ptr(from);
      for (size_t at = 0; weight != 0 && at < sums.size(); ++at) sums[at] += weight * levels[at];
      total += weight;
    }
    uchar* levels = resized.ptr(row);
    for (size_t at = 0; at < sums.size(); ++at)
      levels[at] = uchar(std::clamp(sums[at] / total + 0.5, 0.0, 255.0));
  }
  return resized;
}

// Across and then down, as each side is rounded to whole levels.
cv::Mat as_pillow(const cv::Mat& image, cv::Size size, const std::string& filter) {
  const cv::Mat narrow = with_rows(image.t(), size.width, filter).t();
  return with_rows(narrow, size.height, filter);
}

cv::Mat by_opencv(const cv::Mat& image, cv::Size size, int interpolation) {
  cv::Mat resized;
  cv::resize(image, resized, size, 0, 0, interpolation);
  return resized;
}

}  // namespace

cv::Mat resize(const cv::Mat& image, cv::Size size, const std::string& filter) {
  const bool shrinks = image.cols >= size.width && image.rows >= size.height;
  if (filter == "opencv-area" || (filter == "opencv" && shrinks))
    return by_opencv(image, size, cv::INTER_AREA);
  if (filter.rfind("opencv", 0) == 0 || filter == "deepstream")
    return by_opencv(image, size, cv::INTER_LINEAR);
  if (filter == "fast" && image.cols > 2 * size.width && image.rows > 2 * size.height)
    return by_opencv(as_pillow(image, size * 2, "nearest"), size, cv::INTER_AREA);
  return as_pillow(image, size, filter);
}

}  // namespace vitedge
