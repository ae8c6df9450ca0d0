// ---- Blocks of queries ----------------------------------------------------------------------------------------------
// `prepare` and `finish` have a thread block for each head and block of queries, the heads varying fastest.
struct QueryBlock {
  int batch, head, index;
  Sequence sequence;

  // The last go first, so that what the main kernel needs first is left in L2.
  static DEVICE QueryBlock of(const Params& p) {
    const u32 item = gridDim.x - 1 - blockIdx.x, rest = item / p.heads;
    const int head = item % p.heads;
    if (!PACKED) {
      const int batch = rest / p.query_blocks;
      return {batch, head, int(rest % p.query_blocks), Sequence::of(p, batch)};
    }
    auto first_of = [&](int batch) { return first_block(batch, Sequence::of(p, batch).q_start, BLOCK_M); };
    // Sequences are in order, but for those that end at row 0: the unsound ones, and those of offsets padded with zeros.
    auto is_in_order = [&](int batch) {
      const Sequence sequence = Sequence::of(p, batch);
      return sequence.q_start + sequence.queries > 0;
    };
    int batch = 0;
    for (int end = p.batch; batch + 1 < end;) {
      const int middle = (batch + end) / 2;
      int next = middle;
      while (next < end && !is_in_order(next)) ++next;
      if (next < end && first_of(next) <= rest) batch = next;
      else end = middle;
    }
    return {batch, head, int(rest - first_of(batch)), Sequence::of(p, batch)};
  }

  DEVICE int top() const { return index * BLOCK_M; }
  DEVICE bool exists() const { return !PACKED || (index >= 0 && top() < sequence.queries); }
  DEVICE u32 number(const Params& p) const { return query_block_number(p, sequence, batch, head, index); }
  DEVICE int shares(const Params& p) const { return tiles_met(p, sequence, batch, head, index); }
};
