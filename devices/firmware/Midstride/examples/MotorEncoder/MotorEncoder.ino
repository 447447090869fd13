// A DC motor on an H-bridge with an enable pin (L298, L293), a quadrature encoder, and a current sense resistor.
// Put 10 kilohms from the enable pin to ground. Pins float while the board resets, and the motor could run.
#include "Midstride.h"

const uint8_t ENABLE_PIN = 9, FORWARD_PIN = 7, BACKWARD_PIN = 8;
const uint8_t ENCODER_A = 2, ENCODER_B = 3, CURRENT_SENSE = A0;
const float RADIANS_PER_COUNT = TWO_PI / 1200;  // counting both edges of both signals, at the output shaft
const float AMPERES_PER_STEP = 5.0 / 1024 / 0.5;  // a 5 V reference and 0.5 ohms
const float TOP_SPEED = 30, STALL_CURRENT = 2;  // rad/s and A, from the motor's data sheet
const uint32_t SPEED_WINDOW_US = 10000;

volatile uint32_t counts;
float position, speed, current, duty;

void onA() { counts += digitalRead(ENCODER_A) == digitalRead(ENCODER_B) ? -1 : 1; }
void onB() { counts += digitalRead(ENCODER_A) == digitalRead(ENCODER_B) ? 1 : -1; }

uint32_t readCounts() {
  noInterrupts();
  uint32_t copy = counts;
  interrupts();
  return copy;
}

void sense() { position = (int32_t)readCounts() * RADIANS_PER_COUNT; }

// With both sides low, an enabled bridge shorts the windings, which brakes. A disabled one lets the motor coast.
void halt(Midstride::Stop how) {
  digitalWrite(FORWARD_PIN, LOW);
  digitalWrite(BACKWARD_PIN, LOW);
  analogWrite(ENABLE_PIN, how == Midstride::BRAKE ? 255 : 0);
}

void drive() {
  if (duty == 0) return halt(Midstride::BRAKE);
  analogWrite(ENABLE_PIN, (int)(fabs(duty) * 255 + 0.5));  // first, since braking leaves it fully on
  digitalWrite(FORWARD_PIN, duty > 0);
  digitalWrite(BACKWARD_PIN, duty < 0);
}

Midstride host(Serial, "motor", sense, drive, halt);

void setup() {
  pinMode(FORWARD_PIN, OUTPUT);
  pinMode(BACKWARD_PIN, OUTPUT);
  pinMode(ENCODER_A, INPUT_PULLUP);
  pinMode(ENCODER_B, INPUT_PULLUP);
  attachInterrupt(digitalPinToInterrupt(ENCODER_A), onA, CHANGE);
  attachInterrupt(digitalPinToInterrupt(ENCODER_B), onB, CHANGE);
  Serial.begin(115200);
  host.input("position", "rad", &position);
  host.input("speed", "rad/s", &speed, -TOP_SPEED, TOP_SPEED);
  host.input("current", "A", &current, 0, 2 * STALL_CURRENT);  // the most is drawn when reversing at top speed
  host.output("duty", "", &duty, -1, 1);
  host.begin();
}

void loop() {
  static uint32_t windowBeganUs, windowCounts, senseTotal;
  static uint16_t senseSamples;
  host.poll();
  senseTotal += analogRead(CURRENT_SENSE);  // averaged over the window, since PWM chops it
  senseSamples++;
  uint32_t elapsedUs = micros() - windowBeganUs;
  if (elapsedUs >= SPEED_WINDOW_US) {
    int32_t moved = readCounts() - windowCounts;
    speed = moved * RADIANS_PER_COUNT * 1e6 / elapsedUs;
    current = senseTotal * AMPERES_PER_STEP / senseSamples;
    windowBeganUs += elapsedUs, windowCounts += moved, senseTotal = senseSamples = 0;
  }
}
