// ---- Sequences ------------------------------------------------------------------------------------------------------
// One sequence of the batch. The starts are its first rows in packed tensors, and 0 otherwise.
struct Sequence {
  int queries, keys, q_start, kv_start;

  // The host never reads lengths or offsets, so they are kept within the tensors here.
  static DEVICE Sequence of(const Params& p, int batch) {
{% if paged %}
    const int q_start = clamp(p.q_lengths ? p.q_lengths[batch] : batch * p.seq, 0, p.q_rows);
    const int q_end = clamp(p.q_lengths ? p.q_lengths[batch + 1] : q_start + p.seq, q_start, p.q_rows);
    return {q_end - q_start, clamp(p.kv_lengths[batch], 0, p.kv_seq), q_start, 0};
{% else %}
    if (PACKED) {
      const int q_start = clamp(p.q_lengths[batch], 0, p.q_rows);
      const int q_end = clamp(p.q_lengths[batch + 1], q_start, p.q_rows);
      const int kv_start = clamp(p.kv_lengths[batch], 0, p.kv_rows);
      const int kv_end = clamp(p.kv_lengths[batch + 1], kv_start, p.kv_rows);
      return {q_end - q_start, kv_end - kv_start, q_start, kv_start};
    }
    const int queries = PADDED && p.q_lengths ? clamp(p.q_lengths[batch], 0, p.seq) : p.seq;
    const int keys = PADDED && p.kv_lengths ? clamp(p.kv_lengths[batch], 0, p.kv_seq) : p.kv_seq;
    return {queries, keys, 0, 0};
{% endif %}
  }

  // Where a query stands among the keys.
  DEVICE int position(const Params& p, int query) const { return query + (p.bottom_right ? keys - queries : 0); }
};

// The query at `position` sees the keys first_key(), ..., end_key() - 1.
DEVICE int first_key(const Params& p, int position) { return WINDOW ? max(0, position - p.window_left) : 0; }
DEVICE int end_key(const Params& p, int keys, int position) {
  return CAUSAL || WINDOW ? clamp(position + (CAUSAL ? 0 : p.window_right) + 1, 0, keys) : keys;
}
