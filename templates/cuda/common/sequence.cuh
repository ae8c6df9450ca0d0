// ---- Sequences ------------------------------------------------------------------------------------------------------
// A sequence's rows in a packed tensor. The host never reads the offsets, so they are checked here.
struct Extent {
  int start, length;
  bool is_sound;

  static DEVICE Extent of(const int* offsets, int batch, int rows, int longest) {
    const int before = offsets[max(batch - 1, 0)], start = offsets[batch], end = offsets[batch + 1];
    const u32 length = u32(end) - start;
    const bool has_fallen = (start < before) & (before <= rows);  // into the rows of an earlier sequence
    return {start, int(length), bool((u32(start) <= rows) & (u32(end) <= rows) & (length <= longest) & !has_fallen)};
  }
  DEVICE int end() const { return start + length; }
  DEVICE bool holds(int row) const { return start <= row && row < end(); }
};

// One sequence of the batch. The starts are its first rows in packed tensors, and 0 otherwise.
struct Sequence {
  int queries, keys, q_start, kv_start;

  // One that is not sound is empty: see `SpareRows`.
  static DEVICE Sequence of(const Params& p, int batch) {
    if (PACKED) {
      const Extent q = packed_queries(p, batch), kv = packed_keys(p, batch);
      return q.is_sound & kv.is_sound ? Sequence{q.length, kv.length, q.start, kv.start} : Sequence{};
    }
    const int queries = PADDED && p.q_lengths ? clamp(p.q_lengths[batch], 0, p.seq) : p.seq;
    const int keys = PADDED && p.kv_lengths ? clamp(p.kv_lengths[batch], 0, p.kv_seq) : p.kv_seq;
    return {queries, keys, 0, 0};
  }
  static DEVICE bool is_sound(const Params& p, int batch) {
    return packed_queries(p, batch).is_sound & packed_keys(p, batch).is_sound;
  }

{% if paged %}
  static DEVICE Extent packed_queries(const Params& p, int batch) {
    return p.q_lengths ? Extent::of(p.q_lengths, batch, p.q_rows, p.seq) : Extent{batch * p.seq, p.seq, true};
  }
  static DEVICE Extent packed_keys(const Params& p, int batch) {
    return {0, max(p.kv_lengths[batch], 0), p.kv_lengths[batch] <= p.kv_seq};
  }
{% else %}
  static DEVICE Extent packed_queries(const Params& p, int batch) { return Extent::of(p.q_lengths, batch, p.q_rows, p.seq); }
  static DEVICE Extent packed_keys(const Params& p, int batch) { return Extent::of(p.kv_lengths, batch, p.kv_rows, p.kv_seq); }
{% endif %}

  // Where a query stands among the keys.
  DEVICE int position(const Params& p, int query) const {
{% if paged and shared_prefix %}
    if (kv_start) return keys - 1;  // a share of the prefix, which has its number there: see prefix.cuh
{% endif %}
    return query + (p.bottom_right ? keys - queries : 0);
  }
};

// The query at `position` sees the keys first_key(), ..., end_key() - 1.
DEVICE int first_key(const Params& p, int position) { return WINDOW ? max(0, position - p.window_left) : 0; }
DEVICE int end_key(const Params& p, int keys, int position) {
  return CAUSAL || WINDOW ? clamp(position + (CAUSAL ? 0 : p.window_right) + 1, 0, keys) : keys;
}
