// ---- Producer -------------------------------------------------------------------------------------------------------
struct Maps {
  MatrixMaps<BLOCK_M, 2 * DIM, 2> q;
  MatrixMaps<BLOCK_N, 2 * DIM, 2> k;
  MatrixMaps<BLOCK_N, 2 * V_DIM, 2> v;
  MatrixMaps<BLOCK_M, 2 * V_DIM, 2> d_out;
  const TensorMap& bias;

  DEVICE void prefetch() const {
    q.prefetch();
    k.prefetch();
    v.prefetch();
    d_out.prefetch();
  }
};

// One thread claims the block's tiles, keeps the rings full, and tells the other warps what each step is.
struct Producer {
  const Params& p;
  const Maps& maps;
  Shared& shared;
  Cursor<KV_STAGES> kv;
  Cursor<STAGES> q;
  u32 tiles = 0, steps = 0, links = 0, owner = 0;

  DEVICE void run() {
    for (Scheduler scheduler;; ++tiles) {
      Tile& tile = shared.tiles[tiles % TILES];
      if (!scheduler.next(p, tile)) break;
      const Walk walk = Walk::of(p, tile);
      tile.has_steps = !walk.done();
      if (!tile.has_steps) load_tile(tile);
      if (SCHEDULE == Schedule::two_passes) {
        take_pass<Pass::values>(tile, walk);
        take_pass<Pass::keys>(tile, walk);
      } else {
        take_pass<Pass::all>(tile, walk);
      }
    }
    shared.tiles[tiles % TILES] = {NO_MORE_TILES};
    load_tile(shared.tiles[tiles % TILES]);
    tell_adders({0, 0, Action::first, Gradient::none});
  }

 private:
  template <Pass PASS>
  DEVICE void take_pass(const Tile& tile, Walk walk) {
    // The first step's loads go before those of K and V, whose buffers come free later.
    for (bool opens_tile = PASS != Pass::keys; !walk.done(); opens_tile = false) {
      const Visit visit = visit_of(p, tile.sequence, tile.batch, walk.head, walk.block, tile.index);
      Step step = describe(tile, walk, visit);
      walk.advance(p, tile);
      step.flags.ends_tile = walk.done();
      load_step<PASS>(tile, step);
      if (opens_tile) load_tile(tile);
      if (PASS == Pass::values) continue;
      tell_adders({step.number, visit.turn(), Action(step.flags.action), Gradient::dq, (unsigned char)owner});
      owner = (owner + DQ_PIECES) % GROUPS;
    }
    if (PASS != Pass::keys) tell_adders(link_of(p, tile, Gradient::dv));
    if (PASS != Pass::values) tell_adders(link_of(p, tile, Gradient::dk));
  }

  DEVICE Step describe(const Tile& tile, const Walk& walk, Visit visit) const {
    const Action action = action_in_chain(visit.turn(), tiles_met(p, tile.sequence, tile.batch, walk.head, walk.block));
    Step step = Step::of(p, tile.sequence, tile.batch, walk.head, walk.block, tile.index, visit);
    step.flags.action = u32(ORDERED || action == Action::only ? action : Action::unordered);
    step.flags.owner = owner;
    return step;
  }

  DEVICE void load_tile(const Tile& tile) {
    Barrier& full = shared.kv_slots[kv.index].claim(kv.phase);
    if (tile.has_steps) {
      const Place place = tile.keys_at(tile.first_key(), BLOCK_N);
      maps.k.load(shared.k[kv.index], place, full, false);
      maps.v.load(shared.v[kv.index], place, full, false);
    } else {
      full.arrive();
      full.arrive();
    }
    kv.advance();
  }

  // Q and dO are loaded in the order in which their buffers come free.
  template <Pass PASS>
  DEVICE void load_step(const Tile& tile, const Step& step) {
    const Place place = tile.queries_at(step.head, step.block * BLOCK_M, BLOCK_M);
    auto load_d_out = [&] { maps.d_out.load(shared.d_out[q.index], place, shared.do_slots[q.index].claim(q.phase), false); };

    if (PASS != Pass::values) load_d_out();
    Barrier& full = shared.q_slots[q.index].claim(q.phase);
    shared.steps[steps++ % STEPS] = step;
    maps.q.load(shared.q[q.index], place, full, false);
    load_bytes(&shared.statistics[q.index], statistics_of(p, step.number), sizeof(Statistics), full);
{% if stages_bias %}
    load_bias(tile, step, full);
{% endif %}
    if (PASS == Pass::values) load_d_out();
    q.advance();
  }

{% if stages_bias %}
  DEVICE void load_bias(const Tile& tile, const Step& step, Barrier& full) {
    const u32 groups = bias_is_staged(p) ? step.flags.masked & step.flags.active : 0;
    full.arrive_and_expect(__popc(groups) * Q_CHUNK);
    const Place place = {step.block * BLOCK_M, 0, step.head, tile.batch};
    UNROLL for (int group = 0; group < GROUPS; ++group)
      if (groups >> group & 1) load_box(shared.bias[q.index][group], maps.bias, tile.first_key() + 64 * group, place, full, false);
  }

{% endif %}
  DEVICE void tell_adders(const Link& link) {
    if (!needs_adder(link.action)) return;
    Barrier& full = shared.link_slots[links % LINKS].claim(links / LINKS % 2);
    shared.links[links++ % LINKS] = link;
    full.arrive();
  }
  static DEVICE bool needs_adder(Action action) {
    return action != Action::only && action != Action::apart && (STAGED || action != Action::unordered);
  }
};
