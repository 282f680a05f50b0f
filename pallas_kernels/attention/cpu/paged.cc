// Grouped-query attention over the paged pool and the new tokens.
#include "attention/cpu/attend.h"

namespace {

void turn(float* x, const float* cos, const float* sin, long half) {
  for (long i = 0; i < half; i++) {
    float a = x[i], b = x[half + i];
    x[i] = a * cos[i] - b * sin[i], x[half + i] = b * cos[i] + a * sin[i];
  }
}

bool all_finite(const float* x, long padded_count) {
  Floats zeros = {};
  for (long i = 0; i < padded_count; i += LANES) zeros += load(x + i) * 0.f;
  return sum(zeros) == 0;
}

// One KV head of one request: its committed keys, then the uncommitted ones.
struct Head : Sequence {
  const Array *pool, *fresh, *visible;
  const int32_t* pages;
  long layer, request, head, committed;
  long tokens, group, first_query;

  const char* in_pool(bool values, long position) const {
    const int64_t* shape = pool->shape;
    long page = layer * shape[1] + clamp(pages[position / shape[4]], 0, shape[1] - 1);
    return pool->at((((page * 2 + values) * shape[3] + head) * shape[4] + position % shape[4]) * key_width);
  }

  void read(bool values, long first, long count, float* to) const override {
    const long end = first + count, stride = padded_width(key_width);
    for (long some; first < least(end, committed); first += some, to += some * stride) {
      some = least(least(end, committed) - first, pool->shape[4] - first % pool->shape[4]);
      const char* next = first + count < committed ? in_pool(values, first + count) : in_pool(true, 0);
      Type type = pool->type == Type::U8 ? Type::E4M3 : pool->type;
      read_rows(type, in_pool(values, first), next, some, key_width, to);
    }
    if (first == end) return;
    long row = ((request * 2 + values) * fresh->shape[2] + head) * fresh->shape[3] + first - committed;
    const char* from = fresh->at(row * key_width);
    read_rows(fresh->type, from, from, end - first, key_width, to);
  }

  void mask(long query, bool* seen) const override {
    long token = (first_query + query) / group, keys = fresh->shape[3];
    if (*visible)
      memcpy(seen, visible->at((request * tokens + token) * keys), keys);
    else
      for (long i = shared; i < length; i++) seen[i - shared] = i <= committed + token;
  }
};

}  // namespace

void rotate(const Call& call) {
  const Array &qkv = call.arguments[0], &cos = call.arguments[1], &sin = call.arguments[2];
  const Array *norms = call.arguments + 3, &scales = call.arguments[5];
  const Array &queries = call.results[0], &kv = call.results[1];
  const long batch = kv.shape[0], heads = kv.shape[2], tokens = kv.shape[3], width = kv.shape[4];
  const long group = queries.shape[3], padded = round_up(width, LANES), half = width / 2;
  const float query_scale = (scales ? scales.floats()[0] : 1) / __builtin_sqrtf(width);
  Scratch<> weights(2 * width);
  for (int i = 0; i < 2; i++) widen(norms[i].type, norms[i].data, weights + i * width, norms[i].size);

  call.parallel(batch * tokens, 8 * qkv.size, [&](long row) {
    const long request = row / tokens, token = row % tokens;
    Scratch<> parts((group + 2) * padded);
    float *key = parts + group * padded, *value = key + padded;
    parts.clear();
    for (long head = 0; head < heads; head++) {
      for (long i = 0; i < group + 2; i++) {
        float* x = parts + i * padded;
        widen(qkv.type, qkv.at(((row * heads + head) * (group + 2) + i) * width), x, width);
        if (x == value) break;
        if (norms[x == key]) rms_norm(x, weights + (x == key) * width, width, call.settings[0]);
        turn(x, cos.floats() + row * half, sin.floats() + row * half, half);
        round_to(qkv.type, x, width);
      }
      float* to = queries.floats() + ((request * heads + head) * tokens + token) * group * width;
      for (long q = 0; q < group; q++)
        for (long i = 0; i < width; i++) to[q * width + i] = parts[q * padded + i] * query_scale;

      if (scales) {
        for (long i = 0; i < width; i++) key[i] /= scales.floats()[0], value[i] /= scales.floats()[1];
        round_to_e4m3(key, 2 * padded);
      }
      if (!all_finite(key, 2 * padded))  // See `contain` in inputs.py.
        for (long i = 0; i < width; i++) key[i] = __builtin_nanf(""), value[i] = 0;
      for (int i = 0; i < 2; i++)
        narrow(kv.type, key + i * padded,
               kv.at((((request * 2 + i) * heads + head) * tokens + token) * width), width);
    }
  });
}

void attention(const Call& call) {
  const Array &queries = call.arguments[0], &fresh = call.arguments[1], &visible = call.arguments[2];
  const Array &scales = call.arguments[3], &pool = call.arguments[4], &layer = call.arguments[5];
  const Array &page_table = call.arguments[6], &lengths = call.arguments[7], &out = call.results[0];
  const long batch = queries.shape[0], heads = queries.shape[1], tokens = queries.shape[2];
  const long group = queries.shape[3], width = queries.shape[4], padded = padded_width(width);
  const float value_scale = scales ? scales.floats()[1] : 1;
  memset(out.at(queries.size), 0, (out.size - queries.size) * size_of(out.type));

  auto committed = [&](long request) {
    return pool ? clamp(lengths.ints()[request], 0, page_table.shape[1] * pool.shape[4]) : 0;
  };
  long keys = 0;
  for (long request = 0; request < batch; request++) keys += committed(request) + tokens;
  const long each = tokens * group;
  const long pieces = clamp(call.threads / (batch * heads), ceil_div(each, MOST_QUERIES), each);

  call.parallel(batch * heads * pieces, 2 * keys * heads * each * width, [&](long task) {
    const long request = task / pieces / heads, head = task / pieces % heads, piece = task % pieces;
    const long first = each * piece / pieces, count = each * (piece + 1) / pieces - first;
    Head sequence;
    sequence.key_width = sequence.value_width = width;
    sequence.pool = &pool, sequence.fresh = &fresh, sequence.visible = &visible;
    sequence.request = request, sequence.head = head, sequence.committed = committed(request);
    sequence.tokens = tokens, sequence.group = group, sequence.first_query = first;
    sequence.shared = sequence.committed + (visible ? 0 : first / group);
    sequence.length = sequence.committed + (visible ? fresh.shape[3] : ceil_div(first + count, group));
    if (pool) {
      sequence.layer = clamp(layer.ints()[0], 0, pool.shape[0] - 1);
      sequence.pages = page_table.ints() + request * page_table.shape[1];
    }

    Scratch<> asked(count * padded), mixed(count * padded);
    asked.clear();
    const char* from = queries.at(((request * heads + head) * each + first) * width);
    read_rows(Type::F32, from, from, count, width, asked);
    attend(sequence, asked, count, mixed);
    for (long i = 0; i < count * padded; i += LANES) store(mixed + i, load(mixed + i) * value_scale);
    for (long q = first; q < first + count; q++) {
      long place = ((request * tokens + q / group) * heads + head) * group + q % group;
      narrow(out.type, mixed + (q - first) * padded, out.at(place * width), width);
    }
  });
}
