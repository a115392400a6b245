"""The provider `openvino`. Its package is optional, and is imported only when it is asked for."""
