// ---- A mask's tables of visits --------------------------------------------------------------------------------------
// Fills the tables of visits from the mask's plan: a warp for each block of queries, and a lane for each tile.
extern "C" __global__ void __launch_bounds__(32) list_visits(const __grid_constant__ Params p) {
  const int block = blockIdx.x % row_length(p), table = blockIdx.x / row_length(p);
  const int batch = table / p.visit_heads, head = table % p.visit_heads;
  await_previous_kernel();
  const MaskPlan plan{p};
  const Sequence sequence = Sequence::of(p, batch);
  const int top = block * BLOCK_M, end = min(top + BLOCK_M, sequence.queries);

  const bool has_plan = BOOLEAN_MASK || p.mask_plan;  // without one, the mask bears on every block
  bool skips_faint = !BOOLEAN_MASK && has_plan;
{% if additive %}
  const CommonKeys keys(p, sequence, top, end - 1);
  for (int row_cell = plan.row(top) / CELL; skips_faint && top < end && row_cell <= plan.row(end - 1) / CELL; ++row_cell)
    skips_faint = keys.outweigh_faint_scores(plan.slice(batch, head), row_cell);
{% endif %}

  u32 met = 0;
  for (int first_tile = 0; first_tile < p.key_tiles; first_tile += 32) {
    const int tile = first_tile + lane();
    const u32 in_reach = groups_in_reach(p, sequence, block, tile);
    u32 active = 0, masked = 0;
    UNROLL for (int group = 0; group < GROUPS; ++group) {
      if (!(in_reach >> group & 1)) continue;
      const int key = tile * BLOCK_N + 64 * group;
      Cover cover = {true, true};
      if (has_plan) cover = plan.cover(plan.slice(batch, head), top, end, key, min(key + 64, sequence.keys), skips_faint);
      active |= cover.visible << group;
      masked |= cover.masked << group;
    }
    const u32 meeting = __ballot_sync(ALL_LANES, active);
    const u32 turn = met + __popc(meeting & (1u << lane()) - 1);
    if (tile < p.key_tiles) visits_row(p, batch, head, tile)[block] = Visit::of(turn, active, masked).bits;
    met += __popc(meeting);
  }
  if (lane() == 0) visits_row(p, batch, head, p.key_tiles)[block] = met;
}
