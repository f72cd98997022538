#!/bin/sh
# Builds {{ plan }} with {{ versions }}. An engine suits only the kind of GPU and the
# TensorRT that built it, so run this on the device.
set -e
cd "$(dirname "$0")"
PATH="$PATH:/usr/src/tensorrt/bin"
# An unknown flag is fatal to trtexec, so each version gets its own. It calls 8.5.2 v8502.
version=$(trtexec --help 2>&1 | sed -n 's/.*\[TensorRT v\([0-9]*\)\].*/\1/p' | head -n 1)
if [ "${version:-0}" -lt {{ lines[-1][0] }} ]{{ ' || [ "$version" -ge %d ]' % end if end else "" }}; then
    echo "This needs the trtexec of {{ versions }}, and found ${version:-none}." \
        "Make the model again with --target tensorrt@VERSION." >&2
    exit 2
{% for tag, line in lines %}
elif [ "$version" -ge {{ tag }} ]; then
    {{ line }}
{% endfor %}
fi
