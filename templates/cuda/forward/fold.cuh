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

// Some columns of a row's partial result, which lies in memory as `partial_row` says. They come in fours, PITCH apart.
template <int COLUMNS = 4, int PITCH = 4>
struct RowPiece {
  RowState state = {-INF, 0, 0, 0};
  alignas(16) float o[COLUMNS] = {};

  static DEVICE RowPiece load(const float* row, int column) {
    RowPiece piece = {*reinterpret_cast<const RowState*>(row + V_TILE)};
    UNROLL for (int i = 0; i < COLUMNS; i += 4) copy_four(piece.o + i, row + column + i / 4 * PITCH);
    return piece;
  }

  DEVICE void store(float* row, int column) const {
    UNROLL for (int i = 0; i < COLUMNS; i += 4) copy_four(row + column + i / 4 * PITCH, o + i);
    if (column == 0) *reinterpret_cast<RowState*>(row + V_TILE) = state;
  }

  // The time is that of the trips to memory, so AT_ONCE parts are loaded together. `row_of_part` takes a number.
  template <int AT_ONCE, class RowOfPart>
  DEVICE void fold_in(int count, int column, RowOfPart row_of_part) {
    _Pragma("unroll 1") for (int first = 0; first < count; first += AT_ONCE) {
      RowPiece parts[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i)
        if (i == 0 || first + i < count) parts[i] = load(row_of_part(first + i), column);
      state.unit = parts[0].state.unit;
      state.sink = parts[0].state.sink;
      if constexpr (INVARIANT) fold_in_turn(parts);
      else fold_together(parts);
    }
  }

  DEVICE void store_output(const Params& p, const Tile& tile, int row, int column) const {
    const bool padding = tile.is_padding(p, row);
    auto pair = [&](int i) { return output_pair(o[i], o[i + 1], state.inverse_sum(), padding); };
    UNROLL for (int i = 0; i < COLUMNS; i += 4)
      *reinterpret_cast<uint2*>(output_row(p, tile, row) + column + i / 4 * PITCH) = make_uint2(pair(i), pair(i + 2));
    if (column == 0) store_lse(p, tile, row, state);
  }

 private:
  static DEVICE void copy_four(float* to, const float* from) {
    *reinterpret_cast<float4*>(to) = *reinterpret_cast<const float4*>(from);
  }

  template <int N>
  DEVICE void fold_in_turn(const RowPiece (&parts)[N]) {
    UNROLL for (const RowPiece& part : parts) {
      const Fold fold(state, {part.state.top, part.state.sum, state.unit, state.sink});
      state = fold.state;
      UNROLL for (int i = 0; i < COLUMNS; ++i) o[i] = fold.of(o[i], part.o[i]);
    }
  }

  // In half the instructions, with other roundings.
  template <int N>
  DEVICE void fold_together(const RowPiece (&parts)[N]) {
    float top = state.top;
    UNROLL for (const RowPiece& part : parts) top = fmaxf(top, part.state.top);
    auto weight_of = [&](const RowState& part) { return fast_exp2((part.top - (top == -INF ? 0.f : top)) * state.unit); };
    const float shrink = weight_of(state);
    state.top = top;
    state.sum *= shrink;
    UNROLL for (float& element : o) element *= shrink;
    UNROLL for (const RowPiece& part : parts) {
      const float weight = weight_of(part.state);
      state.sum += weight * part.state.sum;
      UNROLL for (int i = 0; i < COLUMNS; ++i) o[i] += weight * part.o[i];
    }
  }
};
