// The board's end of midstride's serial protocol, version 1. One header, no heap.
#pragma once

#include <Arduino.h>
#include <math.h>
#include <string.h>

class Midstride {
 public:
  enum Stop : uint8_t { COAST, BRAKE };
  static const uint8_t MAX_INPUTS = 12, MAX_OUTPUTS = 8;

  // `sense` refreshes the inputs' variables, just before they are sent. `drive` applies the outputs' variables.
  // `halt` makes the hardware safe: at begin(), when the host says so, and when the lease runs out.
  Midstride(Stream &stream, const char *name, void (*sense)(), void (*drive)(), void (*halt)(Stop))
      : stream_(stream), name_(name), sense_(sense), drive_(drive), halt_(halt) {}

  // Declare channels in setup(). A name is a Python identifier; with its unit it may have 45 characters.
  // The host demands limits for outputs, and for inputs in "rad/s", "m/s", "A" or "degC". False if there is no room.
  // `low` and `high` are the least and the most that it can read. The host refuses a limit beyond them.
  bool input(const char *name, const char *unit, float *value, float low = -INFINITY, float high = INFINITY) {
    if (inputCount_ == MAX_INPUTS) return false;
    inputs_[inputCount_++] = {name, unit, value, low, high, 0};
    return true;
  }

  // `rest` is the value at which nothing is driven.
  bool output(const char *name, const char *unit, float *value, float low, float high, float rest = 0) {
    if (outputCount_ == MAX_OUTPUTS) return false;
    outputs_[outputCount_++] = {name, unit, value, low, high, rest};
    return true;
  }

  void begin() { stop(); }

  // Call on every pass of loop(), and never block there: this is what enforces the lease.
  void poll() {
    if (armed_ && micros() - renewedUs_ >= leaseUs_) stop();
    for (uint8_t budget = MAX_FRAME; budget && stream_.available(); budget--) {
      uint8_t byte = stream_.read();
      if (byte == 0) {
        if (size_ >= 5 && size_ <= sizeof frame_ && unstuff()) obey(frame_[1], frame_ + 3, size_ - 5);
        size_ = 0;
      } else if (size_ < sizeof frame_) {
        frame_[size_++] = byte;
      } else {
        size_ = sizeof frame_ + 1;  // too long: dropped at its end
      }
    }
  }

  bool armed() const { return armed_; }

 private:
  static const uint8_t VERSION = 1, MAX_FRAME = 64;
  struct Channel {
    const char *name, *unit;
    float *value;
    float low, high, rest;
  };

  static uint16_t crc(const uint8_t *data, uint8_t size) {
    uint16_t sum = 0xFFFF;
    while (size--) {
      uint8_t x = (sum >> 8) ^ *data++;
      x ^= x >> 4;
      sum = (sum << 8) ^ ((uint16_t)x << 12) ^ ((uint16_t)x << 5) ^ x;
    }
    return sum;
  }

  // Undoes COBS in place, leaving the frame at frame_[1].
  bool unstuff() {
    uint16_t at = 0;
    while (at < size_) {
      uint8_t run = frame_[at];
      frame_[at] = 0;
      at += run;
    }
    return at == size_ && crc(frame_ + 1, size_ - 3) == (frame_[size_ - 2] | (uint16_t)frame_[size_ - 1] << 8);
  }

  void obey(uint8_t kind, const uint8_t *body, uint8_t size) {
    if (kind == 'H' && size == 4) {
      if (!bootId_) memcpy(&bootId_, body, 4);
      start('b'), put(VERSION), put(bootId_), put(inputCount_), put(outputCount_), text(name_), send();
    } else if (kind == 'D' && size == 1 && body[0] < inputCount_ + outputCount_) {
      describe(body[0]);
    } else if (kind == 'C' && size == 4 * outputCount_) {
      if (armed_) command(body);
    } else if (kind == 'A' && size == 7) {
      uint16_t leaseMs = body[4] | (uint16_t)body[5] << 8;
      if (bootId_ && !memcmp(body, &bootId_, 4) && leaseMs && body[6] <= BRAKE) {
        leaseUs_ = leaseMs * 1000UL, stop_ = (Stop)body[6], renewedUs_ = micros(), armed_ = true;
        rest();
        drive_();
      }
      report();
    } else if (kind == 'X' && size == 0) {
      stop();
      report();
    } else if (kind == 'R' && size == 0) {
      report();
    }
  }

  void command(const uint8_t *body) {
    float values[MAX_OUTPUTS];
    memcpy(values, body, 4 * outputCount_);
    for (uint8_t i = 0; i < outputCount_; i++)
      if (!isfinite(values[i])) return;
    for (uint8_t i = 0; i < outputCount_; i++)
      *outputs_[i].value = constrain(values[i], outputs_[i].low, outputs_[i].high);
    renewedUs_ = micros();
    drive_();
  }

  void rest() {
    for (uint8_t i = 0; i < outputCount_; i++) *outputs_[i].value = outputs_[i].rest;
  }

  void stop() {
    armed_ = false;
    rest();
    halt_(stop_);
  }

  void describe(uint8_t index) {
    const Channel &it = index < inputCount_ ? inputs_[index] : outputs_[index - inputCount_];
    start('c'), put(index), put(it.low), put(it.high), put(it.rest);
    text(it.name), text(" "), text(it.unit), send();
  }

  void report() {
    uint32_t nowUs = micros();
    sense_();
    start('s'), put(bootId_), put(nowUs), put((uint8_t)armed_);
    for (uint8_t i = 0; i < inputCount_; i++) put(*inputs_[i].value);
    send();
  }

  // A reply is built over its request, whose sequence number stays where it is.
  void start(uint8_t kind) { frame_[1] = kind, size_ = 3; }

  template <typename T>
  void put(T value) {
    memcpy(frame_ + size_, &value, sizeof value);
    size_ += sizeof value;
  }

  void text(const char *letters) {
    while (*letters && size_ < sizeof frame_ - 2) frame_[size_++] = *letters++;
  }

  void send() {
    put(crc(frame_ + 1, size_ - 1));
    frame_[0] = 0;
    for (uint8_t at = size_, next = size_; at--;)
      if (!frame_[at]) frame_[at] = next - at, next = at;
    stream_.write((uint8_t)0);
    stream_.write(frame_, size_);
    stream_.write((uint8_t)0);
  }

  Stream &stream_;
  const char *name_;
  void (*sense_)(), (*drive_)(), (*halt_)(Stop);
  Channel inputs_[MAX_INPUTS];
  Channel outputs_[MAX_OUTPUTS];
  uint8_t inputCount_ = 0, outputCount_ = 0, frame_[MAX_FRAME + 1], size_ = 0;
  uint32_t bootId_ = 0, leaseUs_ = 0, renewedUs_ = 0;
  Stop stop_ = COAST;
  bool armed_ = false;
};
