// Memory is watched in lines of 16 bytes. A line is cut into equal cells, as fine as the smallest
// access to it so far, so a vector access usually costs one cell.

#include "memory/shadow.h"

#include "memory/conflicts.h"

namespace __sim {
namespace {

constexpr u32 LINE_BYTES = 16;
constexpr u32 MIN_READS_BETWEEN_PRUNES = 32;

struct Line {
  u32 first_cell;  // 0 until it is touched
  u32 shift;       // log2 of a cell's bytes
};

struct Cell {
  Access write;
  u32 readers;  // a list, newest first; it may also hold writes that `write` need not follow
  u32 reads_until_prune;
};

struct Reader {
  Access access;
  u32 next;
};

// Grows by realloc, which unlike a vector never holds two copies. Index 0 means none.
template <class T>
struct Pool {
  T* items = nullptr;
  u64 size = 1, capacity = 0;

  T& operator[](u32 index) { return items[index]; }
  u32 take(u32 count) {
    if (size + count > capacity) {
      capacity = std::max<u64>(4096, capacity * 2);
      items = static_cast<T*>(capacity >> 32 ? nullptr : realloc(items, capacity * sizeof(T)));
      if (!items) give_up("no memory left for race checks");
    }
    size += count;
    return size - count;
  }
};

struct UnorderedStores {
  Place place;
  u32 bytes;
  u8 before[LINE_BYTES];
  Access earlier, later;
};

vector<UnorderedStores> unordered_stores;

class Shadow {
 public:
  Line* lines;
  Pool<Cell> cells;

  void create(u64 bytes) { lines = static_cast<Line*>(reserve(table_bytes(bytes))); }

  void clear(u64 bytes) {
    memset(lines, 0, table_bytes(bytes));
    cells.size = readers.size = 1;
    free_readers = 0;
  }

  void observe(Place place, u64 bytes, const Access& access, Observer observer) {
    u64 address = place.buffer->offset + place.offset;
    while (bytes) {
      const u32 start = address % LINE_BYTES, count = std::min<u64>(bytes, LINE_BYTES - start);
      Line& line = lines[address / LINE_BYTES];
      const u32 shift = __builtin_ctz(start | count);
      if (!line.first_cell || line.shift > shift) cut(line, shift);
      for (u32 done = 0; done < count; done += 1 << line.shift) {
        Cell& cell = cells[line.first_cell + ((start + done) >> line.shift)];
        if (access.kind == Kind::atomic)
          update(cell, place + done, access, observer);
        else if (is_write(access.kind))
          write(cell, place + done, 1 << line.shift, access, observer);
        else
          read(cell, place + done, access, observer);
      }
      place = place + count, address += count, bytes -= count;
    }
  }

 private:
  Pool<Reader> readers;
  u32 free_readers = 0;

  static u64 table_bytes(u64 bytes) { return (bytes / LINE_BYTES + 1) * sizeof(Line); }

  void cut(Line& line, u32 shift) {
    const u32 count = LINE_BYTES >> shift, first = cells.take(count);
    for (u32 index = 0; index < count; ++index) {
      Cell cell{};
      if (line.first_cell) {
        const Cell& whole = cells[line.first_cell + (index << shift >> line.shift)];
        cell = {whole.write, 0, whole.reads_until_prune};
        for (u32 at = whole.readers; at; at = readers[at].next) push(cell, readers[at].access);
      }
      cells[first + index] = cell;
    }
    line = {first, shift};
  }

  void push(Cell& cell, Access access) {
    u32 index = free_readers;
    if (index)
      free_readers = readers[index].next;
    else
      index = readers.take(1);
    readers[index] = {access, cell.readers};
    cell.readers = index;
  }

  void unlink(u32& link) {
    const u32 index = link;
    link = readers[index].next;
    readers[index].next = free_readers;
    free_readers = index;
  }

  void read(Cell& cell, Place place, const Access& access, Observer observer) {
    check_read(place, cell.write, access, observer);
    for (u32 at = cell.write.kind == Kind::atomic ? cell.readers : 0; at; at = readers[at].next)
      if (const Access& other = readers[at].access; is_write(other.kind) && !observer.follows(other))
        report_conflict(place, other, access);
    if (!cell.readers) {
      cell.reads_until_prune = MIN_READS_BETWEEN_PRUNES;
      return push(cell, access);
    }
    Reader& newest = readers[cell.readers];
    if (newest.access.cluster != cluster.number) {
      // Every write to come races with an earlier cluster's read, so that one is enough.
      while (newest.next) unlink(newest.next);
    } else if (stands_for(access, newest.access, observer)) {
      newest.access = access;
    } else {
      if (!cell.reads_until_prune--) prune(cell, access, observer);
      push(cell, access);
    }
  }

  // Atomics need no order among themselves, but each must follow every other access.
  void update(Cell& cell, Place place, const Access& access, Observer observer) {
    if (cell.write.kind != Kind::atomic) check_read(place, cell.write, access, observer);
    if (cell.write.kind != Kind::none) push(cell, cell.write);
    bool has_stranger = false;  // One that nothing in this cluster can follow stands for all such.
    for (u32* link = &cell.readers; *link;) {
      const Access& earlier = readers[*link].access;
      const bool follows = observer.follows(earlier);
      if (earlier.kind != Kind::atomic && !follows) report_conflict(place, earlier, access);
      if (earlier.kind == Kind::atomic && (follows || has_stranger)) {
        unlink(*link);
      } else {
        has_stranger |= earlier.cluster != cluster.number;
        link = &readers[*link].next;
      }
    }
    cell.write = access;
    cell.reads_until_prune = MIN_READS_BETWEEN_PRUNES;
  }

  // A read by wgmma or TMA does not: a TMA write may follow it with no proxy fence.
  static bool stands_for(const Access& read, const Access& earlier, Observer observer) {
    return !crosses_proxies(earlier, read) && observer.follows(earlier);
  }

  // Drops the reads that a newer one stands for, which bounds a list by the number of threads.
  void prune(Cell& cell, const Access& read, Observer observer) {
    static vector<u64> listed_in(2 * cluster.threads.size());
    static u64 round = 0;
    ++round;
    u32 kept = 0;
    for (u32* link = &cell.readers; *link;) {
      const Access& access = readers[*link].access;
      bool redundant = stands_for(read, access, observer);
      if (!redundant && (!is_async(access.kind) || access.kind == Kind::wgmma_read)) {
        u64& mark = listed_in[2 * access.thread + is_async(access.kind)];
        redundant = mark == round;
        mark = round;
      }
      if (redundant)
        unlink(*link);
      else
        link = &readers[*link].next, ++kept;
    }
    cell.reads_until_prune = std::max(kept, MIN_READS_BETWEEN_PRUNES);
  }

  void write(Cell& cell, Place place, u32 bytes, const Access& access, Observer observer) {
    if (cell.write.kind == Kind::barrier_init) report_barrier_in_use(place, cell.write, access);
    Access unordered{};
    const auto check = [&](const Access& earlier) {
      if (earlier.kind == Kind::none) return;
      if (observer.follows(earlier)) return check_proxies(place, earlier, access, observer);
      // PTX leaves two writes to one place by one group of cp.async undefined, whatever the values.
      const bool one_group = access.kind == Kind::cp_async_write && earlier.kind == access.kind &&
                             earlier.clock == access.clock;
      if (!may_repeat(earlier.kind) || !may_repeat(access.kind) || one_group)
        report_conflict(place, earlier, access);
      unordered = earlier;
    };
    check(cell.write);
    for (; cell.readers; unlink(cell.readers)) check(readers[cell.readers].access);
    if (unordered.kind != Kind::none) {
      unordered_stores.push_back({place, bytes, {}, unordered, access});
      memcpy(unordered_stores.back().before, place.pointer(), bytes);
      cell.reads_until_prune = MIN_READS_BETWEEN_PRUNES;
      push(cell, unordered);  // A store of another value must follow both.
    }
    cell.write = access;
  }

  // A TMA load is left out so that a stage refilled too early shows whatever the data.
  static bool may_repeat(Kind kind) {
    return kind == Kind::store || kind == Kind::cp_async_write || kind == Kind::tma_store_write;
  }
};

Shadow global_shadow;
vector<Shadow> shared_shadows;

}  // namespace

void create_shadows() {
  global_shadow.create(plan.global_bytes);
  shared_shadows.resize(plan.cluster_blocks);
  for (Shadow& shadow : shared_shadows) shadow.create(plan.shared_bytes);
}

void forget_shared_memory() {
  for (u32 rank = 0; rank < plan.cluster_blocks; ++rank) {
    shared_shadows[rank].clear(plan.shared_bytes);
    memset(plan.shared_memory + rank * BLOCK_PITCH, POISON, plan.shared_bytes);
  }
}

void observe(Place place, u64 bytes, const Access& access, Observer observer) {
  if (is_write(access.kind)) compare_unordered_stores();
  Shadow& shadow = place.buffer->shared ? shared_shadows[place.block->rank] : global_shadow;
  shadow.observe(place, bytes, access, observer);
}

void compare_unordered_stores() {
  for (const UnorderedStores& stores : unordered_stores)
    if (memcmp(stores.before, stores.place.pointer(), stores.bytes))
      report_conflict(stores.place, stores.earlier, stores.later);
  unordered_stores.clear();
}

void print_written_runs(const Buffer& buffer) {
  const u64 end = buffer.offset + buffer.size;
  u64 run_start = buffer.offset;
  const auto end_run = [&](u64 at) {
    if (at > run_start)
      printf("wrote %u %llu %llu\n", buffer.id, run_start - buffer.offset, at - run_start);
  };
  for (u64 address = buffer.offset, next; address < end; address = next) {
    const Line line = global_shadow.lines[address / LINE_BYTES];
    const u32 cell = line.first_cell + (address % LINE_BYTES >> line.shift);
    next = (address | ((line.first_cell ? 1 << line.shift : LINE_BYTES) - 1)) + 1;
    if (!line.first_cell || global_shadow.cells[cell].write.kind == Kind::none) {
      end_run(address);
      run_start = next;
    }
  }
  end_run(end);
}

}  // namespace __sim
