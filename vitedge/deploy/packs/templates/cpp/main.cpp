// The command: a line for each image, with its path and its answer, parted by tabs.
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <filesystem>
#include <opencv2/imgcodecs.hpp>
#include <stdexcept>

#include "classifier.h"

namespace {

constexpr char kUsage[] =
    "usage: classify [--pack DIR] [--threads N] [--maps DIR] [--self-test] [IMAGE...]";

struct Arguments {
  std::string pack = ".", maps;
  int threads = 0;
  bool self_test = false;
  std::vector<std::string> images;
};

std::optional<Arguments> parse(int count, char** words) {
  Arguments given;
  for (int at = 1; at < count; ++at) {
    const std::string word = words[at];
    if (word == "--self-test") {
      given.self_test = true;
    } else if (word == "--pack" && at + 1 < count) {
      given.pack = words[++at];
    } else if (word == "--maps" && at + 1 < count) {
      given.maps = words[++at];
    } else if (word == "--threads" && at + 1 < count) {
      if ((given.threads = std::atoi(words[++at])) < 1) return {};
    } else if (word.rfind("-", 0) == 0) {
      return {};
    } else {
      given.images.push_back(word);
    }
  }
  if (given.images.empty() && !given.self_test) return {};
  return given;
}

void print(const std::string& path, const vitedge::Prediction& found) {
  std::printf("%s", path.c_str());
  for (const auto& answer : found.answers)
    std::printf("\t%s\t%.4f", answer.label.c_str(), answer.score);
  for (size_t at = 0; found.index < 0 && found.classes.empty() && at < found.outputs.size(); ++at)
    std::printf("%c%.6g", at ? ' ' : '\t', found.outputs[at]);
  if (found.passed) std::printf(*found.passed ? "\tpass" : "\treject");
  std::printf(found.known.value_or(true) ? "\n" : "\tunknown\n");
}

// As a grey PNG, under the image's name. No file is written over.
void save(const cv::Mat& classes, const std::filesystem::path& image, const std::string& folder) {
  if (classes.empty()) throw std::runtime_error("Only a segmenter has maps to write.");
  const auto path = std::filesystem::path(folder) / image.filename().replace_extension(".png");
  if (std::filesystem::exists(path)) throw std::runtime_error(path.string() + " is in the way.");
  std::filesystem::create_directories(folder);
  if (!cv::imwrite(path.string(), classes))
    throw std::runtime_error(path.string() + " cannot be written.");
}

}  // namespace

int main(int count, char** words) {
  const auto given = parse(count, words);
  if (!given) {
    std::fprintf(stderr, "%s\n", kUsage);
    return 2;
  }
  try {
    vitedge::Classifier classifier(given->pack, given->threads);
    if (given->self_test)
      std::printf("The self-test passed: the outputs are %.2f%% from the stored ones.\n",
                  100 * classifier.self_test());
    for (const auto& path : given->images) {
      const vitedge::Prediction found = classifier.predict_file(path);
      if (!given->maps.empty()) save(found.classes, path, given->maps);
      print(path, found);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
  return 0;
}
