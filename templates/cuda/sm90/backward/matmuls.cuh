// ---- Matmuls --------------------------------------------------------------------------------------------------------
// One warpgroup's five matmuls, and its places in the rings that feed them. Each `issue` is one wgmma group.
struct Matmuls {
  Shared& shared;
  const int group;
  Cursor<KV_STAGES> kv;
  Cursor<STAGES> q;
  Cursor<DS_STAGES> ds_written, ds_read;
  const Descriptor base = Descriptor::of(&shared, 0);

  DEVICE void await_tile() { shared.kv_slots[kv.index].full.wait(kv.phase); }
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

  // S' = K Q'
  DEVICE void issue_s(float (&s)[SCORES]) const { issue_scores<DIM>(s, keys(), queries()); }
  // dP' = V dO'
  DEVICE void issue_dp(float (&dp)[SCORES]) const { issue_scores<V_DIM>(dp, values(), d_out()); }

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

  // One piece of dQ = dS K, over all of the tile's keys.
  DEVICE void issue_dq(float (&dq)[PIECE / 2], int slab, int piece) const {
    const Descriptor a = with_chunks(in_ring(shared.ds, ds_read.index).at(slab, KV_CHUNK), KV_CHUNK);
    const Descriptor b = with_chunks(keys().at(piece, PIECE / 64 * KV_CHUNK), KV_CHUNK);
    discard(dq);
    mma_fence();
    UNROLL for (int step = 0; step < BLOCK_N / 16; ++step) mma_dq(dq, a.at(step, 16 * ROW), b.at(step, 16 * ROW), step > 0);
    mma_commit();
  }

  // Stores this warp's 16 rows of dS', for whichever warpgroups compute dQ.
  DEVICE void share_ds(const u32 (&ds)[FRAGMENTS], int warp) {
    Barrier& full = shared.ds_slots[ds_written.index].claim(ds_written.phase);
    const u32 row = shared_address(shared.ds[ds_written.index]) + (16 * warp + lane() % 16) * ROW;
    UNROLL for (int step = 0; step < BLOCK_M / 16; ++step)
      store_four_matrices(row + step / 4 * KV_CHUNK + ((step % 4 * 2 + lane() / 16) ^ lane() % 8) * 16, ds + 4 * step);
    publish_shared();
    __syncwarp();
    if (lane() == 0) full.arrive();
    ds_written.advance();
  }

 private:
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
  DEVICE void issue_scores(float (&scores)[SCORES], Descriptor tile, Descriptor block) const {
    const Descriptor a = with_chunks(tile.at(group, 64 * ROW), 16), b = with_chunks(block, 16);
    discard(scores);
    mma_fence();
    UNROLL for (int step = 0; 16 * step < COLUMNS; ++step)
      mma_scores(scores, a.at(step / 4, KV_CHUNK).at(step % 4, 32), b.at(step / 4, Q_CHUNK).at(step % 4, 32), step > 0);
    mma_commit();
  }
};

// Waits until at most PENDING later groups run, so that this accumulator is complete.
template <int PENDING, int N>
DEVICE void await_product(float (&accumulator)[N]) {
  mma_wait<PENDING>();
  pin(accumulator);
}
