# For --sdm conda with a CUDA provider. The node needs only NVIDIA's driver.
# A job imports the controller's rebatch, so this holds only what its stages
# import. For PyTorch checkpoints, add torch, safetensors and the model's own packages.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - huggingface-hub==2.8.0
      - jinja2==3.1.6
      - matplotlib==3.11.2
      - ml-dtypes==0.7.0
      - numpy==2.4.6
      - onnx==1.24.0
      - onnx-ir==1.2.0
      - onnxruntime-gpu[cuda,cudnn]==1.32.0
      - onnxscript==0.7.2
      - openvino==2026.5.1
      - protobuf==7.37.1
      - psutil==7.2.2
      - pydantic==2.14.4
      - pyyaml==6.0.5
      - rich==15.0.0
      - threadpoolctl==3.8.0
