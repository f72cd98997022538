# What released versions offered. Entries are added, and never changed or removed.
names: [ClipPrediction, Diagnosis, Evaluation, FramePrediction, InputError, Inspection, Prediction,
  Predictor, Results, Timing, VitedgeError, __version__, benchmark, compress, demo, doctor, evaluate,
  export_model, finetune, inspect_model, list_recipes, load_results, predict, search, write_report]
positional:
  benchmark: [models]
  compress: [model, data, out]
  demo: [out]
  doctor: []
  evaluate: [model, data]
  export_model: [model, out]
  finetune: [model, data, out]
  inspect_model: [model]
  list_recipes: []
  load_results: [run]
  predict: [bundle, images]
  search: [model, data, out]
  write_report: [runs, out]
defaults:
  benchmark:
    models: required
    target: null
    device: null
    device_python: null
    precision: null
    batch_size: 1
    runs: 100
    duration: null
    rate: null
    deadline: null
    frame_size: [1280, 720]
    threads: null
    weights: null
  compress:
    model: required
    data: required
    out: required
    calibration: null
    recipe: balanced
    target: onnxruntime
    device: null
    device_python: null
    precision: null
    baselines: [mobilenetv3_large_100, efficientnet_b0]
    max_drop: null
    max_class_drop: null
    ok_class: null
    max_escape: null
    group_by: null
    limit: null
    threads: null
    weights: null
    labels: null
    roi: null
    resize: null
    mean: null
    std: null
    analysis: true
    images: true
  demo: {out: runs/demo, model: facebook/dinov2-small}
  doctor: {device: null, device_python: null}
  evaluate: {model: required, data: required, target: null, device: null, device_python: null, precision: null,
    limit: null, threads: null, weights: null, labels: null, roi: null, resize: null, mean: null,
    std: null, stride: 1}
  export_model: {model: required, out: required, target: onnxruntime, precision: null, calibration: null,
    weights: null, labels: null, roi: null, resize: null, mean: null, std: null}
  finetune: {model: required, data: required, out: required, mode: auto, size: null, epochs: null,
    batch_size: null, learning_rate: null, seed: null, training: null, group_by: null, ok_class: null,
    max_escape: null, threads: null, weights: null, labels: null, roi: null, resize: null, mean: null,
    std: null}
  inspect_model: {model: required, weights: null, data: null, out: null, limit: 48, images: true}
  list_recipes: {}
  load_results: {run: required}
  predict: {bundle: required, images: required, target: null, device: null, device_python: null, threads: null,
    stride: 1, smooth: 1}
  search:
    model: required
    data: required
    out: required
    max_drop: null
    max_latency: null
    time_budget: 30
    calibration: null
    target: onnxruntime
    device: null
    device_python: null
    precision: null
    baselines: [mobilenetv3_large_100, efficientnet_b0]
    max_class_drop: null
    ok_class: null
    max_escape: null
    group_by: null
    limit: null
    threads: null
    weights: null
    labels: null
    roi: null
    resize: null
    mean: null
    std: null
    analysis: true
    images: true
  write_report: {runs: required, out: required, images: false}
flags:
  compress: [--data, --out, --calibration, --recipe, --target, --device, --device-python, --precision,
    --baseline, --max-drop, --max-class-drop, --ok-class, --max-escape, --group-by, --limit, --threads,
    --weights, --labels, --roi, --resize, --mean, --std, --no-analysis, --no-images]
  search: [--data, --out, --max-drop, --max-latency, --time-budget, --calibration, --target, --device,
    --device-python, --precision, --baseline, --max-class-drop, --ok-class, --max-escape, --group-by,
    --limit, --threads, --weights, --labels, --roi, --resize, --mean, --std, --no-analysis, --no-images]
  finetune: [--data, --out, --mode, --size, --epochs, --batch-size, --learning-rate, --seed, --training,
    --group-by, --ok-class, --max-escape, --threads, --weights, --labels, --roi, --resize, --mean,
    --std]
  export: [--out, --target, --precision, --calibration, --weights, --labels, --roi, --resize, --mean,
    --std]
  evaluate: [--data, --target, --device, --device-python, --precision, --limit, --threads, --weights,
    --labels, --roi, --resize, --mean, --std, --stride, --json]
  predict: [--target, --device, --device-python, --threads, --stride, --smooth, --json]
  benchmark: [--target, --device, --device-python, --precision, --batch-size, --runs, --duration,
    --rate, --deadline, --frame-size, --threads, --weights, --json]
  inspect: [--data, --out, --limit, --no-images, --weights, --json]
  report: [--out, --no-images]
  recipes: []
  doctor: [--device, --device-python, --json]
  demo: [--out]
