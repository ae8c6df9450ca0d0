// ---- Folding partial results ----------------------------------------------------------------------------------------
// Adds the result of some keys to that of others:
//     o = Σ w * o,   sum = Σ w * sum,   w = 2^((own top - greater top) * unit).
// Its roundings are spelt out, so that every kernel which folds the same parts in the same order gets the same bits.
// A part that saw no key changes nothing.
class Fold {
  float shrink, weight;

 public:
  RowState state;

  DEVICE Fold(const RowState& so_far, const RowState& part) : state(part) {
    state.top = fmaxf(so_far.top, part.top);
    const float finite = state.top == -INF ? 0.f : state.top;
    shrink = fast_exp2((so_far.top - finite) * part.unit);
    weight = fast_exp2((part.top - finite) * part.unit);
    state.sum = of(so_far.sum, part.sum);
  }

  DEVICE float of(float so_far, float part) const { return __fmaf_rn(weight, part, __fmul_rn(shrink, so_far)); }
};

// Four columns of a row's partial result, which lies in memory as `partial_row` says.
struct RowPiece {
  RowState state = {-INF, 0, 0, 0};
  float4 o = {0, 0, 0, 0};

  static DEVICE RowPiece load(const float* row, int column) {
    return {*reinterpret_cast<const RowState*>(row + V_TILE), *reinterpret_cast<const float4*>(row + column)};
  }

  DEVICE void store(float* row, int column) const {
    *reinterpret_cast<float4*>(row + column) = o;
    if (column == 0) *reinterpret_cast<RowState*>(row + V_TILE) = state;
  }

  // The time is that of the trips to memory, so AT_ONCE parts are loaded together. `row_of_part` takes a number.
  template <int AT_ONCE, class RowOfPart>
  DEVICE void fold_in(int count, int column, RowOfPart row_of_part) {
    _Pragma("unroll 1") for (int first = 0; first < count; first += AT_ONCE) {
      RowPiece parts[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i)
        if (i == 0 || first + i < count) parts[i] = load(row_of_part(first + i), column);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (i > 0 && i % 2 == 0 && first + i >= count) break;
        const float4 x = parts[i].o;
        const Fold fold(state, {parts[i].state.top, parts[i].state.sum, parts[0].state.unit, parts[0].state.sink});
        state = fold.state;
        o = {fold.of(o.x, x.x), fold.of(o.y, x.y), fold.of(o.z, x.z), fold.of(o.w, x.w)};
      }
    }
  }

  DEVICE void store_output(const Params& p, const Tile& tile, int row, int column) const {
    const bool padding = tile.is_padding(p, row);
    *reinterpret_cast<uint2*>(output_row(p, tile, row) + column) = make_uint2(
        output_pair(o.x, o.y, state.inverse_sum(), padding), output_pair(o.z, o.w, state.inverse_sum(), padding));
    if (column == 0) store_lse(p, tile, row, state);
  }
};
