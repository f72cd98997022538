# `tensorrt` is that of the JetPack most often flashed; --device finds the real one.
# The opset follows from it, by tensorrt.yaml.
# `capability` is the GPU's, and `memory_gb` that of the smallest module commonly sold.
jetson-nano:
  {title: Nano, tensorrt: "8.2", capability: "5.3", memory_gb: 4,
   precisions: [fp16, fp32], measurable: false}
jetson-xavier-nx:
  {title: Xavier NX, tensorrt: "8.5", capability: "7.2", memory_gb: 8,
   precisions: [fp16, fp32, int8]}
jetson-agx-xavier:
  {title: AGX Xavier, tensorrt: "8.5", capability: "7.2", memory_gb: 16,
   precisions: [fp16, fp32, int8]}
jetson-orin-nano:
  {title: Orin Nano, tensorrt: "10.3", capability: "8.7", memory_gb: 8,
   precisions: [fp16, fp32, int8]}
jetson-orin-nx:
  {title: Orin NX, tensorrt: "10.3", capability: "8.7", memory_gb: 8,
   precisions: [fp16, fp32, int8]}
jetson-agx-orin:
  {title: AGX Orin, tensorrt: "10.3", capability: "8.7", memory_gb: 32,
   precisions: [fp16, fp32, int8]}
jetson-thor:
  {title: Thor, tensorrt: "10.13", capability: "11.0", memory_gb: 128,
   precisions: [fp16, fp32, int8, fp8]}
