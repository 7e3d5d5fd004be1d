// Writes and reads the header of a safetensors file. Only the code in checkpoint/ uses it, and
// writes and reads the tensors' data itself.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/files.hpp"
#include "rankwise/tensor.hpp"

namespace rankwise::train {

/// The format's limit for the JSON of a header.
constexpr std::int64_t kMaxHeaderBytes = 100'000'000;
constexpr std::string_view kPickleHint =
    "hint: convert it, for example by loading it in transformers and calling save_pretrained()";

/// What the header says about one tensor, apart from its offsets.
struct TensorInfo {
  std::string name;
  DType dtype;
  Shape shape;
};

/// Writes the header to a new file, and returns the bytes that it wrote. It sorts `infos` into the
/// order in which the caller must write their data: the widest dtypes first, so that every tensor
/// is aligned.
std::string write_header(File& file, std::vector<TensorInfo>& infos, std::int64_t step);

/// One tensor in a header that was read.
struct HeaderEntry {
  std::string code;            ///< The format's name for the dtype, such as "F32".
  std::optional<DType> dtype;  ///< It is empty if Rankwise lacks that dtype.
  Shape shape;
  std::int64_t begin = 0;  ///< The offset of its first byte in the file.
  std::int64_t end = 0;
};

struct Header {
  std::int64_t bytes = 0;  ///< Its size, with the 8 bytes of its length.
  std::string sha256;
  std::map<std::string, HeaderEntry> tensors;
};

/// Reads a file's header, and checks that its tensors fill the rest of the file exactly. Any fault
/// is a CheckpointError.
Header read_header(const File& file);

/// Throws a CheckpointError that names the format, if the file is of one that users may get in
/// place of a model, such as a pickle or a pointer of Git LFS.
void require_no_other_format(const File& file);

}  // namespace rankwise::train
