// Stands in for the header of TensorRT's plugin library. Nothing links.
#pragma once

extern "C" bool initLibNvInferPlugins(void* logger, const char* space);
