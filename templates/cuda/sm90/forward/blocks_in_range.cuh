// With no mask, a position is the block's own number, and the producer has nothing to tell the consumers.
{% if not paged %}
using TileScheduler = Scheduler;

struct BlockSender {
  DEVICE explicit BlockSender(const TensorMap&) {}
  DEVICE void start_tile(const Params&, const Tile&) {}
  DEVICE int announce(const Params&, Shared&, u32, int position) { return position; }
  DEVICE void load_bias(const Params&, Shared&, const Tile&) {}
};

{% endif %}
struct BlockReceiver {
  DEVICE KeyBlock receive(const Params&, Shared&, u32, int position, int) const { return {position}; }
  DEVICE void request_bias(const Params&, Shared&, const Tile&, int, int) const {}
  DEVICE void await_bias(Shared&, const KeyBlock&) const {}
  DEVICE void release_bias(Shared&, const KeyBlock&) {}
};
