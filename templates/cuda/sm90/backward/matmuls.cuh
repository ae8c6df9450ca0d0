// ---- Matmuls --------------------------------------------------------------------------------------------------------
// One warpgroup's five matmuls, and its places in the rings that feed them. Each `issue` is one wgmma group.
struct Matmuls {
  Shared& shared;
  const int group;
  Cursor<KV_STAGES> kv;
  Cursor<STAGES> q;
  Cursor<DS_STAGES> ds_written, ds_read;
  const Descriptor base = Descriptor::of(&shared, 0);
  u32 held_k[(DIM + 15) / 16 * 4], held_v[(V_DIM + 15) / 16 * 4];  // with KV_IN_REGISTERS, this warp's 16 rows

  DEVICE void await_tile() { shared.kv_slots[kv.index].full.wait(kv.phase); }
  // Until all other warps have released the tile that this one released last.
  DEVICE void await_tile_released() {
    if (kv.index) shared.kv_slots[kv.index - 1].free.wait(kv.phase);
    else shared.kv_slots[KV_STAGES - 1].free.wait(kv.phase ^ 1);
  }
  DEVICE void await_q() { shared.q_slots[q.index].full.wait(q.phase); }
  DEVICE void await_d_out() { shared.do_slots[q.index].full.wait(q.phase); }
  DEVICE void await_ds() { shared.ds_slots[ds_read.index].full.wait(ds_read.phase); }
  DEVICE void release_q() { release(shared.q_slots[q.index]); }
  DEVICE void release_previous_q() { release(shared.q_slots[q.index ? q.index - 1 : STAGES - 1]); }
  DEVICE void release_d_out() { shared.do_slots[q.index].release(); }
  DEVICE void release_ds() {
    shared.ds_slots[ds_read.index].release();
    ds_read.advance();
  }
  DEVICE void release_tile() {
    release(shared.kv_slots[kv.index]);
    kv.advance();
  }

  DEVICE void hold_tile(int warp) {
    hold(held_k, shared.k[kv.index], warp);
    hold(held_v, shared.v[kv.index], warp);
  }

  // S' = K Q'
  DEVICE void issue_s(float (&s)[SCORES]) const { issue_scores<DIM>(s, held_k, keys(), queries()); }
  // dP' = V dO'
  DEVICE void issue_dp(float (&dp)[SCORES]) const { issue_scores<V_DIM>(dp, held_v, values(), d_out()); }

  // dV += P' dO
  DEVICE void issue_dv(float (&dv)[V_DIM / 2], const u32 (&weights)[FRAGMENTS]) const {
    const Descriptor b = with_chunks(d_out(), Q_CHUNK);
    pin(dv);
    mma_fence();
    UNROLL for (int step = 0; step < BLOCK_M / 16; ++step) mma_dv(dv, weights + 4 * step, b.at(step, 16 * ROW), 1);
    mma_commit();
  }

  // dK += dS' Q
  DEVICE void issue_dk(float (&dk)[DIM / 2], const u32 (&ds)[FRAGMENTS]) const {
    const Descriptor b = with_chunks(queries(), Q_CHUNK);
    pin(dk);
    mma_fence();
    UNROLL for (int step = 0; step < BLOCK_M / 16; ++step) mma_dk(dk, ds + 4 * step, b.at(step, 16 * ROW), 1);
    mma_commit();
  }

  // Piece number `i` of dQ = dS K, over all of the tile's keys.
  DEVICE void issue_dq(float (&dq)[PIECE / 2], int i) const {
    const Descriptor a = with_chunks(in_ring(shared.ds, ds_read.index).at(i / K_PIECES, KV_CHUNK), KV_CHUNK);
    const Descriptor b = with_chunks(keys().at(i % K_PIECES * (PIECE / 64), KV_CHUNK), KV_CHUNK);
    discard(dq);
    mma_fence();
    UNROLL for (int step = 0; step < BLOCK_N / 16; ++step) mma_dq(dq, a.at(step, 16 * ROW), b.at(step, 16 * ROW), step > 0);
    mma_commit();
  }

  // Stores this warp's 16 rows of dS', for whichever warpgroups compute dQ.
  DEVICE void share_ds(const u32 (&ds)[FRAGMENTS], int warp) {
    Barrier& full = shared.ds_slots[ds_written.index].claim(ds_written.phase);
    UNROLL for (int step = 0; step < BLOCK_M / 16; ++step)
      store_four_matrices(fragment_address(shared.ds[ds_written.index], warp, step), ds + 4 * step);
    publish_shared();
    __syncwarp();
    if (lane() == 0) full.arrive();
    ds_written.advance();
  }

 private:
  // Of this lane's row, for the 16 columns from 16 * `step` on of a warp's keys.
  static DEVICE u32 fragment_address(const char* matrix, int warp, int step) {
    const u32 row = shared_address(matrix) + (16 * warp + lane() % 16) * ROW;
    return row + step / 4 * KV_CHUNK + ((step % 4 * 2 + lane() / 16) ^ lane() % 8) * 16;
  }
  template <int N>
  static DEVICE void hold(u32 (&held)[N], const char* matrix, int warp) {
    UNROLL for (int step = 0; step < N / 4; ++step) load_matrices(held + 4 * step, fragment_address(matrix, warp, step));
  }

  // For a buffer that the threads themselves read.
  static DEVICE void release(Slot& slot) {
    __syncwarp();
    slot.release();
  }

  template <int SLOTS, int BYTES>
  DEVICE Descriptor in_ring(const char (&ring)[SLOTS][BYTES], u32 index) const {
    return base.at(1, ring[0] - shared.k[0]).at(index, BYTES);
  }
  DEVICE Descriptor keys() const { return in_ring(shared.k, kv.index); }
  DEVICE Descriptor values() const { return in_ring(shared.v, kv.index); }
  DEVICE Descriptor queries() const { return in_ring(shared.q, q.index); }
  DEVICE Descriptor d_out() const { return in_ring(shared.d_out, q.index); }

  template <int COLUMNS>
  DEVICE void issue_scores(float (&scores)[SCORES], const u32* held, Descriptor tile, Descriptor block) const {
    const Descriptor a = with_chunks(tile.at(group, 64 * ROW), 16), b = with_chunks(block, 16);
    discard(scores);
    mma_fence();
    UNROLL for (int step = 0; 16 * step < COLUMNS; ++step) {
      const Descriptor of_block = b.at(step / 4, Q_CHUNK).at(step % 4, 32);
      if (KV_IN_REGISTERS) mma_scores(scores, held + 4 * step, of_block, step > 0);
      else mma_scores(scores, a.at(step / 4, KV_CHUNK).at(step % 4, 32), of_block, step > 0);
    }
    mma_commit();
  }
};

// Waits until at most PENDING later groups run, so that this accumulator is complete.
template <int PENDING, int N>
DEVICE void await_product(float (&accumulator)[N]) {
  mma_wait<PENDING>();
  pin(accumulator);
}
