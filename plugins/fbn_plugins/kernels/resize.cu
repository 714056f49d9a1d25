// The steps that shrink a large 8-bit RGB picture, as OpenCV does them on a CPU. A thread makes one byte.
using Byte = unsigned char;

// Where a thread's byte lies, in a picture of `width`.
struct Place {
  int y, x, channel;

  __device__ explicit Place(int width) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    y = index / 3 / width, x = index / 3 % width, channel = index % 3;
  }
};

// The mean of each pair of rows if `rows` is 1, and of columns if `columns` is. An odd last one is dropped.
extern "C" __global__ void halve(const Byte* __restrict__ source, Byte* __restrict__ target, int height, int width,
                                 int rows, int columns) {
  const Place to(width >> columns);
  if (to.y >= height >> rows) return;
  source += ((to.y << rows) * width + (to.x << columns)) * 3 + to.channel;
  const int down = rows * width * 3, right = columns * 3;
  const int sum = source[0] + source[right] + source[down] + source[down + right];
  const int rounding = rows && columns ? 2 : 1 + sum / 4 % 2;  // OpenCV rounds the mean of four up, and of two to even
  target[(to.y * (width >> columns) + to.x) * 3 + to.channel] = (sum + rounding) / 4;
}

// The weight of a pixel at `distance`: Keys' cubic with a = −0.75, or a triangle.
__device__ inline float weight(float distance, int cubic) {
  constexpr float A = -0.75f;
  const float d = distance < 0 ? -distance : distance;
  if (!cubic) return d < 1 ? 1 - d : 0;
  return d < 1 ? ((A + 2) * d - (A + 3)) * d * d + 1 : ((A * d - 5 * A) * d + 8 * A) * d - 4 * A;
}

// To `side` × `side`, with the edge pixels repeated. If `reversed` is 1, the source is BGR.
extern "C" __global__ void interpolate(const Byte* __restrict__ source, Byte* __restrict__ target, int height,
                                       int width, int side, int cubic, int reversed) {
  const Place to(side);
  if (to.y >= side) return;
  const float y = (to.y + 0.5f) * height / side - 0.5f, x = (to.x + 0.5f) * width / side - 0.5f;
  const int top = int(y + 1) - 2, left = int(x + 1) - 2;
  source += reversed ? 2 - to.channel : to.channel;
  float sum = 0.5f;
  for (int row = top; row < top + 4; ++row)
    for (int column = left; column < left + 4; ++column)
      sum += weight(row - y, cubic) * weight(column - x, cubic) *
             source[(min(max(row, 0), height - 1) * width + min(max(column, 0), width - 1)) * 3];
  target[(to.y * side + to.x) * 3 + to.channel] = min(max(int(sum), 0), 255);
}
