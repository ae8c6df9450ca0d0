// ---- The line of tiles ----------------------------------------------------------------------------------------------
// A thread block works on a "bundle" at a time: the tiles of p.bundle_packs neighbouring packs of one request. Only the
// GPU knows the lengths, so every warp lays the bundles end to end, and its thread block takes one stretch of that line.
struct Request {
  u32 bundles;
  u32 cost;  // of each: its key blocks, and some more for starting and storing it

  static DEVICE Request of(const Params& p, int batch) {
    const Sequence sequence = Sequence::of(p, min(batch, p.batch - 1));
    const int queries = batch < p.batch ? sequence.queries : 0;
    const int first = first_key(p, sequence.keys - min(queries, BLOCK_M >> p.pack_shift));
    const int blocks = ceil_div(sequence.keys, BLOCK_N) - u32(first) / BLOCK_N;
    return {u32(ceil_div(queries << p.pack_shift, BLOCK_M) * p.bundles), u32((blocks >> p.cost_shift) + p.start_cost)};
  }
};

// A thread block's part of one bundle, as one of its warps sees it.
struct Piece {
  Tile tile;
  bool is_first;     // it starts the bundle, and so stores the output
  int later_pieces;  // of the bundle, in the next stretches
};

class Line {
  const Params& p;
  u32 length = 0, stretch;
  u32 share_cost = 0;  // if set, a bundle's size is its number of shares, and each stretch is one share
  Walk walk;
  u32 position, end;

 public:
  int part;  // the number of this thread block's stretch

  // A thread block waits only for later stretches. They go to the blocks that start first, so that the wait ends even
  // if the card cannot hold all blocks at once.
  DEVICE explicit Line(const Params& p) : p(p) {
    u32 longest = 0;
    for_each_request([&](const Request& request) {
      length += request.bundles * request.cost;
      longest = max(longest, request.bundles ? request.cost : 0);
    });
    length = __reduce_add_sync(ALL_LANES, length);
    // Beyond this, folding one more share takes longer than it saves.
    const u32 shortest = max(p.cut_cost, u32(sqrtf(float(__reduce_max_sync(ALL_LANES, longest)) * p.fold_cost / 16)));
    stretch = max(ceil_div(length, gridDim.x), shortest);
    prefer_one_piece_each(max(length / gridDim.x, shortest));

    part = ceil_div(length, stretch) - 1 - int(blockIdx.x);
    position = part < 0 ? length : part * stretch;
    end = min(position + stretch, length);
  }

  DEVICE bool done() const { return position >= end; }

  // `member` is the warp's pack within the bundle.
  DEVICE Piece next(int member) {
    const Walk::Found found = walk.find(p, position, [&](int batch) {
      const Request request = Request::of(p, batch);
      return request.bundles * size_of(request);
    });
    const u32 size = size_of(Request::of(p, found.batch));
    const u32 bundle = found.offset / size, start = position - found.offset % size;
    Piece piece = {tile_at(found.batch, bundle, member), start == position, ceil_div(start + size, stretch) - 1 - part};
    piece.tile.blocks = portion(piece.tile.blocks, position - start, end - start, size);
    position = start + size;
    return piece;
  }

 private:
  template <class Visit>
  DEVICE void for_each_request(Visit visit) const {
    _Pragma("unroll 2") for (int first = 0; first < p.batch; first += 32) visit(Request::of(p, first + lane()));
  }

  DEVICE u32 size_of(const Request& request) const { return share_cost ? max(request.cost / share_cost, 1) : request.cost; }

  // Most stretches meet two bundles. Where there are few, cutting each into whole shares may be quicker.
  DEVICE void prefer_one_piece_each(u32 cost) {
    u32 shares = 0, slowest = 0;
    share_cost = cost;
    for_each_request([&](const Request& request) {
      shares += request.bundles * size_of(request);
      slowest = max(slowest, request.bundles ? request.cost / size_of(request) : 0);
    });
    shares = __reduce_add_sync(ALL_LANES, shares);
    const u32 slack = p.cut_cost + (KV_8BIT ? 0 : stretch / 8);  // a few idle SMs leave the memory busy
    if (shares <= gridDim.x && __reduce_max_sync(ALL_LANES, slowest) <= stretch + slack) {
      length = shares;
      stretch = 1;
    } else {
      share_cost = 0;
    }
  }

  DEVICE Tile tile_at(int batch, u32 bundle, int member) const {
    Tile tile = {batch};
    tile.pack = bundle % p.bundles * p.bundle_packs + member;
    tile.kv_head = u32(tile.pack) / p.packs_per_kv_head;
    tile.first_query = bundle / p.bundles * (BLOCK_M >> p.pack_shift);
    tile.sequence = Sequence::of(p, batch);
    tile.blocks = visible_blocks(p, tile, 0, BLOCK_M);
    return tile;
  }
};
