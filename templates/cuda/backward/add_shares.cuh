// ---- Shares that lie apart ------------------------------------------------------------------------------------------
// In a small call, a tile's parts all end at once, and would wait long for their turns at dK and dV. So each stores a
// share of its own, and this kernel adds them in their order. A thread block takes 32 columns of 64 keys.
extern "C" __global__ void __launch_bounds__(128, 1) add_shares(const __grid_constant__ Params p) {
  constexpr int K_STRIPS = (DIM + 31) / 32, V_STRIPS = (V_DIM + 31) / 32;
  const int strip = blockIdx.x % (K_STRIPS + V_STRIPS), rest = blockIdx.x / (K_STRIPS + V_STRIPS);
  const int slabs = ceil_div(p.kv_seq, 64), slab = rest % slabs;
  const int kv_head = rest / slabs % p.kv_heads, batch = rest / slabs / p.kv_heads;
  await_previous_kernel();
  const Sequence sequence = Sequence::of(p, batch);
  if (PACKED && 64 * slab >= sequence.keys) return;

  const bool is_dk = strip < K_STRIPS;
  const int column = 32 * (is_dk ? strip : strip - K_STRIPS), columns = min(32, (is_dk ? DIM : V_DIM) - column);
  const u32 first_share = key_tile_number(p, sequence, batch, kv_head, slab / GROUPS) * p.parts;
  const Gradient gradient = is_dk ? Gradient::dk : Gradient::dv;
  const float4* const first = sum_of(p, gradient, first_share * GROUPS + slab % GROUPS, 0).values + 16 * column + threadIdx.x;

  // All loads of a batch are issued before the first is used.
  constexpr int AT_ONCE = 8, FROM_SHARE_TO_SHARE = GROUPS * 16 * (DIM + V_DIM);
  float totals[16] = {};
  _Pragma("unroll 1") for (int part = 0; part < p.parts; part += AT_ONCE) {
    float4 shares[AT_ONCE][4] = {};
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      UNROLL for (int j = 0; j < 4; ++j)
        if (part + i < p.parts && 8 * j < columns) shares[i][j] = __ldcs(first + (part + i) * FROM_SHARE_TO_SHARE + 128 * j);
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      UNROLL for (int j = 0; j < 4; ++j) add_four(totals, j, shares[i][j]);
  }
  const Rows rows = is_dk ? dk_rows(p, sequence, batch, kv_head, 64 * slab) : dv_rows(p, sequence, batch, kv_head, 64 * slab);
  store_piece<32>(rows, column, columns, totals);
}
