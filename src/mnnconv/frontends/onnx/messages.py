"""The fields of ONNX's messages that we read. Importing the onnx package for its own classes takes most of a second."""

from mnnconv.frontends.protos import Messages

MESSAGES = Messages("""
message Model { Graph graph = 7; repeated Opset opset_import = 8; repeated Function functions = 25; }
message Opset { string domain = 1; int64 version = 2; }
message Graph {
  repeated Node node = 1; repeated Tensor initializer = 5; repeated SparseTensor sparse_initializer = 15;
  repeated ValueInfo input = 11; repeated ValueInfo output = 12; repeated ValueInfo value_info = 13;
}
message Function {
  string name = 1; repeated string input = 4; repeated string output = 5; repeated Node node = 7;
  repeated Opset opset_import = 9; string domain = 10; repeated Attribute attribute_proto = 11; string overload = 13;
}
message Node {
  repeated string input = 1; repeated string output = 2; string name = 3; string op_type = 4;
  repeated Attribute attribute = 5; string domain = 7; string overload = 8;
}
message Attribute {
  string name = 1; int32 type = 20; string ref_attr_name = 21;
  float f = 2; int64 i = 3; bytes s = 4; Tensor t = 5; Graph g = 6; Type tp = 14; SparseTensor sparse_tensor = 22;
  repeated float floats = 7; repeated int64 ints = 8; repeated bytes strings = 9;
}
message ValueInfo { string name = 1; Type type = 2; }
message Type {
  oneof kind {
    TensorType tensor = 1; bytes sequence = 4; bytes map = 5; bytes opaque_value = 7; bytes sparse_tensor = 8;
    bytes optional_value = 9;
  }
}
message TensorType { int32 elem_type = 1; Shape shape = 2; }
message Shape { repeated Dimension dim = 1; }
message Dimension { int64 dim_value = 1 [default = -1]; }
message Tensor {
  repeated int64 dims = 1; int32 data_type = 2; string name = 8; bytes raw_data = 9;
  repeated float float_data = 4; repeated int32 int32_data = 5; repeated int64 int64_data = 7;
  repeated double double_data = 10; repeated uint64 uint64_data = 11;
  repeated Entry external_data = 13; int32 data_location = 14;
}
message Entry { string key = 1; string value = 2; }
message SparseTensor { Tensor values = 1; Tensor indices = 2; repeated int64 dims = 3; }
""")
