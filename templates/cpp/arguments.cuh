// ---- Host: the caller's arguments -----------------------------------------------------------------------------------
constexpr i64 UNBOUNDED = 1 << 30;  // sizes stay below this, so that a position plus a window fits an int
constexpr int QK_BYTES = QK_8BIT ? 1 : 2;

i64 divide_up(i64 a, i64 b) { return (a + b - 1) / b; }
i64 q_rows(const tunekit_params& a) { return PACKED ? a.q_tokens : a.seq; }
i64 kv_rows(const tunekit_params& a) { return PACKED ? a.kv_tokens : a.kv_seq; }
bool has_queries(const tunekit_params& a) { return a.batch && a.heads && a.seq && q_rows(a); }
bool has_keys(const tunekit_params& a) { return a.kv_seq && kv_rows(a); }

tunekit_params defaults() {
  tunekit_params a = {};
  a.size = sizeof a;
  a.scale = float(1 / std::sqrt(double(DIM)));
  a.window_left = a.window_right = -1;
  a.bottom_right = PACKED;
  return a;
}

// Checks what the division of work depends on.
tunekit_status check_shape(const tunekit_params* params) {
  if (!params || params->size != sizeof *params) return TUNEKIT_BAD_STRUCT;
  const tunekit_params& a = *params;
  for (i64 size : std::initializer_list<i64>{a.batch, a.heads, a.kv_heads, a.seq, a.kv_seq, q_rows(a), kv_rows(a)})
    if (size < 0 || size >= UNBOUNDED) return TUNEKIT_BAD_SIZE;
  if (a.heads && (!a.kv_heads || a.heads % a.kv_heads)) return TUNEKIT_BAD_SIZE;
  if (double(a.batch * a.heads) * V_SPLITS * divide_up(a.seq, BLOCK_M) >= UNBOUNDED) return TUNEKIT_BAD_SIZE;
  return a.window_left < -1 || a.window_right < -1 ? TUNEKIT_BAD_VALUE : TUNEKIT_OK;
}

// A feature is honoured or refused, never ignored.
tunekit_status check_features(const tunekit_params& a) {
  const bool window = a.window_left != -1 || (!CAUSAL && a.window_right != -1);
  if ((window && !WINDOW) || (a.softcap != 0 && !SOFTCAP) || (a.alibi_slopes && !ALIBI) ||
      ((a.q_lengths || a.kv_lengths) && !RAGGED) || ((a.q_scale || a.k_scale) && !QK_8BIT))
    return TUNEKIT_NOT_COMPILED_IN;
  return std::isfinite(a.scale) && (!SOFTCAP || (a.softcap > 0 && std::isfinite(a.softcap))) ? TUNEKIT_OK
                                                                                              : TUNEKIT_BAD_VALUE;
}

bool aligned(const void* pointer, uintptr_t bytes) { return reinterpret_cast<uintptr_t>(pointer) % bytes == 0; }

// Strides as the kernels take them: 0 along an axis that is never stepped along.
tunekit_strides used(tunekit_strides s, i64 batch, i64 heads, i64 rows) {
  return {batch > 1 && !PACKED ? s.batch : 0, heads > 1 ? s.head : 0, rows > 1 ? s.row : 0};
}

tunekit_status check_tensor(const void* data, tunekit_strides strides, int element) {
  if (!data) return TUNEKIT_NULL_POINTER;
  if (!aligned(data, 16)) return TUNEKIT_MISALIGNED;
  for (i64 stride : {strides.batch, strides.head, strides.row})
    if (stride < 0 || stride >= (1ll << 40) / element || stride * element % 16) return TUNEKIT_BAD_STRIDE;
  return TUNEKIT_OK;
}

// Checks the tensors that a call with queries touches.
tunekit_status check_tensors(const tunekit_params& a) {
  const tunekit_strides out = used(a.out_strides, a.batch, a.heads, q_rows(a));
  if (auto failed = check_tensor(a.out, out, 2)) return failed;
  if ((a.batch > 1 && !PACKED && out.batch < V_DIM) || (a.heads > 1 && out.head < V_DIM) || (q_rows(a) > 1 && out.row < V_DIM))
    return TUNEKIT_BAD_STRIDE;
  for (auto small : std::initializer_list<const void*>{a.lse, a.q_lengths, a.kv_lengths, a.alibi_slopes, a.q_scale, a.k_scale})
    if (!aligned(small, 4)) return TUNEKIT_MISALIGNED;
  if (!has_keys(a)) return TUNEKIT_OK;

  if ((ALIBI && !a.alibi_slopes) || (PACKED && !(a.q_lengths && a.kv_lengths))) return TUNEKIT_NULL_POINTER;
  if (auto failed = check_tensor(a.q, used(a.q_strides, a.batch, a.heads, q_rows(a)), QK_BYTES)) return failed;
  if (auto failed = check_tensor(a.k, used(a.k_strides, a.batch, a.kv_heads, kv_rows(a)), QK_BYTES)) return failed;
  return check_tensor(a.v, used(a.v_strides, a.batch, a.kv_heads, kv_rows(a)), 2);
}

// The kernels' parameters, all but the division of work.
Params translate(const tunekit_params& a) {
  Params p = {};
  p.q = static_cast<const unsigned short*>(a.q), p.k = static_cast<const unsigned short*>(a.k);
  p.v = static_cast<const unsigned short*>(a.v), p.out = static_cast<unsigned short*>(a.out);
  p.lse = a.lse, p.alibi_slopes = a.alibi_slopes, p.q_scale = a.q_scale, p.k_scale = a.k_scale;
  p.q_lengths = a.q_lengths, p.kv_lengths = a.kv_lengths;

  auto set = [](i64& batch, i64& head, i64& row, tunekit_strides s) { batch = s.batch, head = s.head, row = s.row; };
  set(p.q_batch, p.q_head, p.q_row, used(a.q_strides, a.batch, a.heads, q_rows(a)));
  set(p.k_batch, p.k_head, p.k_row, used(a.k_strides, a.batch, a.kv_heads, kv_rows(a)));
  set(p.v_batch, p.v_head, p.v_row, used(a.v_strides, a.batch, a.kv_heads, kv_rows(a)));
  set(p.out_batch, p.out_head, p.out_row, used(a.out_strides, a.batch, a.heads, q_rows(a)));

  auto side = [](i64 keys) { return keys < 0 ? UNBOUNDED : std::min(keys, UNBOUNDED); };
  p.scale = a.scale, p.softcap = a.softcap;
  p.batch = a.batch, p.heads = a.heads, p.seq = a.seq, p.kv_seq = a.kv_seq, p.q_rows = q_rows(a), p.kv_rows = kv_rows(a);
  p.bottom_right = a.bottom_right != 0, p.window_left = side(a.window_left), p.window_right = CAUSAL ? 0 : side(a.window_right);
  p.slope_stride = a.alibi_per_batch ? a.heads : 0;
  p.q_scale_stride = a.q_scale_per_head != 0, p.k_scale_stride = a.k_scale_per_head != 0;
  return p;
}

const char* message(tunekit_status status) {
  switch (status) {
    case TUNEKIT_OK: return "ok";
    case TUNEKIT_BAD_STRUCT: return "params is null, or its size is not this export's sizeof(tunekit_params)";
    case TUNEKIT_BAD_SIZE: return "sizes and the number of tiles must be from 0 to 2^30 - 1, and heads a multiple of kv_heads";
    case TUNEKIT_BAD_VALUE: return "scale must be finite, softcap positive and finite, and a window -1 or more";
    case TUNEKIT_BAD_STRIDE: return "strides must be multiples of 16 bytes from 0 to below 2^40, and those of out at least a row";
    case TUNEKIT_NULL_POINTER: return "q, k, v, out, the ALiBi slopes or the offsets of a packed batch are null";
    case TUNEKIT_MISALIGNED: return "q, k, v and out must be aligned to 16 bytes, the workspace to 256 and the rest to 4";
    case TUNEKIT_NOT_COMPILED_IN: return "a window, softcap, slopes, lengths or scales are given to an export without that feature";
    case TUNEKIT_SMALL_WORKSPACE: return "the workspace is null or smaller than workspace_bytes() asks for";
    case TUNEKIT_WRONG_ARCHITECTURE: return "this export is not compiled for the current GPU, or needs more shared memory than it has";
    case TUNEKIT_TENSOR_MAP_ERROR: return "the CUDA driver could not encode a tensor map";
    case TUNEKIT_CUDA_ERROR: return "a CUDA call failed: cudaGetLastError() tells why";
  }
  return "unknown status";
}
