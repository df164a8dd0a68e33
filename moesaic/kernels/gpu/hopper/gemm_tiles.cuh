// Which tiles of gemm.cu a block takes, and where their operands are.
//
// One SM can draw only about a hundredth of the memory's speed, so a last round with few tiles would be slow. The
// last two rounds are therefore shared out by steps. A block begins with the first steps of a tile that its neighbour
// ends with, and hands it the sums. They are added in the same order as in a whole tile, so no bit changes.
//
// With many rounds of tiles that are not all full, blocks would drift apart, and those that share an operand would
// each read it from memory. There they claim their tiles one by one instead. A cluster that claims has no block idle:
// where a slot's last row tile has no neighbour, both blocks take that one, with different weights.

struct Rotation {
  const float2* angles;  // see `Rotary`
  const int* positions;
  const unsigned* gains;  // pairs of BF16
  float eps;
  int columns;  // the leading outputs, which are queries
};

struct Problem {
  const char* x;
  const float *x_scales, *w_scales;
  float* out_scales;
  const int* counts;  // of each slot's rows; null for a dense GEMM
  const int* pairs;  // [slots, rows] where the rows are gathered from tokens
  int* places;  // receives each of those pairs' row of the output
  uint4* handed_sums;  // [blocks, 8 warps, 32, 32 lanes] all UNSENT between launches
  unsigned* claims;  // zero between launches; given where tiles may be claimed
  int rows;  // of a dense GEMM, or the most that a slot can have
  int slots, outputs, row_bytes, splits;
  unsigned per_choice;  // 2^31 over a token's choices, rounded up, to find a pair's token without dividing
  int stacked;  // every slot has room for `rows`; otherwise one follows the other, on a multiple of 16
  int slot_stride, row_stride, group_stride;  // of `x_scales`
  int power_of_two;
  int read_once;  // whether the GEMM is bound by memory, and its weights should be the first to leave L2
  Rotation rotation;
};

constexpr int STAGES = 4;  // of the ring of buffers
constexpr int WIDTH = GATED ? 128 : NARROW ? 384 : 256;  // a cluster's outputs
constexpr int BAND = 16;  // row tiles that pass over the weights together, so that both operands stay in L2
constexpr int HANDOVER = 10;  // the steps that sharing tiles must save to pay
// With fewer rounds, the idle end of the last costs more than claiming saves. Half will do where memory is the bound.
constexpr int CLAIMED_ROUNDS = 6;

enum Stretch { WHOLE, FIRST_STEPS, LAST_STEPS };

DEVICE int paired() { return cluster_size() - 1; }  // also the shift that divides by a cluster's size

// A cluster's work. Tiles are numbered slot by slot, and it takes them in rising order. No load is issued while a
// tile is being found, so this avoids divisions, which are slow, where it can.
struct Schedule {
  int workers, index, whole_tiles, groups, unit = 0, end_unit = 0;
  bool claims;

  DEVICE Schedule(const Problem& p, int tiles, int groups) : whole_tiles(tiles), groups(groups) {
    const int clusters = gridDim.x >> paired(), rounds = tiles <= clusters ? 1 : ceil_div(tiles, clusters);
    claims = p.claims && rounds >= CLAIMED_ROUNDS >> p.read_once;
    const bool uneven = rounds > 1 && (rounds * clusters - tiles) * groups >= HANDOVER * clusters;
    const bool shares = uneven && !claims && p.splits == 1;
    workers = shares || claims ? clusters : rounds == 1 ? tiles : ceil_div(tiles, rounds);
    index = workers - 1 - (blockIdx.x >> paired());  // so a block waits only for one that started before it
    if (shares) {
      whole_tiles = (rounds - 2) * workers;
      const int units = (tiles - whole_tiles) * groups;
      unit = index * units / workers, end_unit = (index + 1) * units / workers;
    }
  }

  // The next tile, or -1. Part of one also sets `stretch` and `steps`.
  DEVICE int next(int& stretch, int& steps) {
    if (index >= 0 && index < whole_tiles) return (index += workers) - workers;
    if (unit == end_unit) return -1;
    const int tile = whole_tiles + unit / groups, offset = unit % groups;
    steps = min(groups - offset, end_unit - unit), unit += steps;
    stretch = offset ? FIRST_STEPS : steps < groups ? LAST_STEPS : WHOLE;
    return tile;
  }
};

// Where a tile's operands are.
struct Place {
  int slot = 0, first_index = 0, first_row = 0;  // the slot, its first tile's number and its first row
  int count, row, column, second_column, part, first_group, steps, stretch;
  bool shares_weights;
  int mailbox = 0, last_stage = STAGES - 1, stage_before = STAGES - 1;
};

// How a slot is cut into clusters' tiles. One is two row tiles by a column, or where it may claim, one by two columns.
struct Cuts {
  bool by_columns;
  int span_bits, columns;

  DEVICE Cuts(const Problem& p) : by_columns(p.claims && paired()) {
    span_bits = 7 + (!NARROW && !by_columns && paired());
    columns = ceil_div(p.outputs, WIDTH) * p.splits >> by_columns;
  }

  DEVICE int spans(int rows) const { return rows + (1 << span_bits) - 1 >> span_bits; }

  // A warp does these two.
  DEVICE int all_tiles(const Problem& p) const {
    if (!p.counts) return spans(p.rows) * columns;
    int own = 0;
    _Pragma("unroll 4") for (int slot = threadIdx.x % 32; slot < p.slots; slot += 32) own += spans(p.counts[slot]);
    return __reduce_add_sync(~0u, own) * columns;
  }

  DEVICE void find_slot(const Problem& p, int index, Place& at) const {
    const int lane = threadIdx.x % 32;
    at.count = p.rows;
    ROLLED for (int passed = 32; p.counts && passed == 32; at.slot += passed) {
      const int count = at.slot + lane < p.slots ? p.counts[at.slot + lane] : 0, own = spans(count) * columns;
      const int end = running_sum(own, lane);
      const bool earlier = at.first_index + end <= index;
      passed = __popc(__ballot_sync(~0u, earlier));
      at.first_index += __reduce_add_sync(~0u, earlier * own);
      at.first_row += __reduce_add_sync(~0u, earlier * (p.stacked ? p.rows : ceil_div(count, 16) * 16));
      at.count = __shfl_sync(~0u, count, passed);
    }
  }

  DEVICE void find_in_slot(const Problem& p, int index, Place& at) const {
    unsigned band = 0, band_height = 1, down = 0, across = index - at.first_index;
    if (const unsigned height = spans(at.count), band_size = BAND * 128 >> span_bits; height > 1) {
      if (height > band_size) band = across / (band_size * columns) * band_size, across -= band * columns;
      band_height = min(height - band, band_size), down = across % band_height, across /= band_height;
    }
    at.part = 0;
    if (p.splits > 1) at.part = across % p.splits, across /= p.splits;
    at.shares_weights = !NARROW && paired() && (!by_columns || (down | 1) < band_height);
    if (by_columns) across = 2 * across + (at.shares_weights ? down % 2 : cluster_rank()), down &= ~1;
    at.row = (band + down << span_bits) + (at.shares_weights ? cluster_rank() * 128 : 0);
    const int leftmost = across * WIDTH;
    at.column = leftmost + (NARROW ? cluster_rank() * 256 : 0);
    at.second_column = NARROW ? leftmost + 128 + cluster_rank() * 64 : at.column + (GATED ? p.outputs : 128);
  }
};
