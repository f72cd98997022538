cmake_minimum_required(VERSION 3.16)
project(classifier CXX)

set(ENGINE onnxruntime CACHE STRING "onnxruntime or tensorrt")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# Only these three parts of OpenCV are needed, and they install without its CMake files.
find_path(OPENCV_INCLUDE opencv2/imgproc.hpp PATH_SUFFIXES opencv4)
foreach(part core imgproc imgcodecs)
  find_library(OPENCV_${part} opencv_${part})
endforeach()

add_library(classifier classifier.cpp framing.cpp resize.cpp engine_${ENGINE}.cpp)
target_compile_features(classifier PUBLIC cxx_std_17)
target_include_directories(classifier PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_include_directories(classifier SYSTEM PUBLIC ${OPENCV_INCLUDE})
target_link_libraries(classifier PUBLIC ${OPENCV_core} ${OPENCV_imgproc} ${OPENCV_imgcodecs})

if(ENGINE STREQUAL "tensorrt")
  find_path(tensorrt_INCLUDE NvInfer.h)
  find_library(tensorrt_LIBRARY nvinfer)
  find_library(PLUGIN_LIBRARY nvinfer_plugin)
  find_path(CUDA_INCLUDE cuda_runtime_api.h HINTS /usr/local/cuda/include)
  find_library(CUDA_LIBRARY cudart HINTS /usr/local/cuda/lib64)
  target_include_directories(classifier SYSTEM PRIVATE ${CUDA_INCLUDE})
  target_link_libraries(classifier PRIVATE ${CUDA_LIBRARY} ${PLUGIN_LIBRARY})
else()
  find_path(onnxruntime_INCLUDE onnxruntime_cxx_api.h
    PATH_SUFFIXES onnxruntime onnxruntime/core/session)
  find_library(onnxruntime_LIBRARY onnxruntime)
endif()
target_include_directories(classifier SYSTEM PRIVATE ${${ENGINE}_INCLUDE})
target_link_libraries(classifier PRIVATE ${${ENGINE}_LIBRARY})
# An engine from conda-forge needs the newer C++ library that lies beside it.
get_filename_component(ENGINE_FOLDER ${${ENGINE}_LIBRARY} DIRECTORY)
target_link_directories(classifier PUBLIC ${ENGINE_FOLDER})

add_executable(classify main.cpp)
target_link_libraries(classify PRIVATE classifier)
