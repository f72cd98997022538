#!/bin/sh
# Builds {{ plan }} with TensorRT {{ version }} or later. An engine suits only the kind of GPU and the
# TensorRT that built it, so run this on the device.
set -e
cd "$(dirname "$0")"
PATH="$PATH:/usr/src/tensorrt/bin"
{{ line }}
