// Runs firmware on simavr's ATmega328P at the pace of the wall clock, with its UART on a pty and the MotorEncoder
// sketch's motor on its pins. Prints the pty's name, then lines of "simulated ms, what, value". SIGUSR1 resets it.
// Given a bootloader's hex file too, it is a Mega 2560 with no motor, which starts when the host first writes.
#define _GNU_SOURCE
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#include "avr_adc.h"
#include "avr_ioport.h"
#include "avr_uart.h"
#include "sim_avr.h"
#include "sim_elf.h"
#include "sim_hex.h"

enum { HERTZ = 16000000, SLICE = 1600, PORTB = 0x25, PORTD = 0x2B, TCCR1A = 0x80, OCR1AL = 0x88 };
static int pty;
static volatile sig_atomic_t reset_wanted;

static void on_signal(int number) { reset_wanted = number; }
static void on_byte(avr_irq_t *irq, uint32_t value, void *unused) { (void)!write(pty, &(uint8_t){value}, 1); }
static void no_log(avr_t *avr, const int level, const char *format, va_list arguments) {}

static double wall_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

int main(int argc, char **argv) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  signal(SIGUSR1, on_signal);
  int quiet = dup(1);  // simavr prints to standard output while it loads
  dup2(2, 1);
  avr_global_logger_set(no_log);
  static elf_firmware_t firmware;
  avr_t *avr = avr_make_mcu_by_name(argc == 3 ? "atmega2560" : "atmega328p");
  if (argc < 2 || elf_read_firmware(argv[1], &firmware) || avr_init(avr)) return 1;
  firmware.frequency = HERTZ, firmware.vcc = firmware.avcc = firmware.aref = 5000;
  avr_load_firmware(avr, &firmware);
  if (argc == 3) {
    uint32_t size, start;
    uint8_t *bootloader = read_ihex_file(argv[2], &size, &start);
    if (!bootloader) return 1;
    avr_loadcode(avr, bootloader, size, start);
    avr->pc = avr->reset_pc = start;
    avr->codeend = avr->flashend;
  }
  FILE *record = fdopen(quiet, "w");
  setlinebuf(record);

  struct termios raw;
  pty = posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK);
  if (pty < 0 || grantpt(pty) || unlockpt(pty) || tcgetattr(pty, &raw)) return 1;
  cfmakeraw(&raw);
  tcsetattr(pty, TCSANOW, &raw);
  fprintf(record, "%s\n", ptsname(pty));

  avr_irq_t *uart = avr_io_getirq(avr, AVR_IOCTL_UART_GETIRQ('0'), 0);
  avr_irq_t *pins = avr_io_getirq(avr, AVR_IOCTL_IOPORT_GETIRQ('D'), 0);
  avr_irq_t *sense = avr_io_getirq(avr, AVR_IOCTL_ADC_GETIRQ, ADC_IRQ_ADC0);
  avr_irq_register_notify(uart + UART_IRQ_OUTPUT, on_byte, NULL);
  avr_ioctl(avr, AVR_IOCTL_UART_SET_FLAGS('0'), &(uint32_t){0});

  if (argc == 3) poll(&(struct pollfd){pty, POLLIN}, 1, -1);

  const double dt = (double)SLICE / HERTZ;
  double origin = wall_seconds(), speed = 0, position = 0, last_duty = 0;
  long count = 0;
  int was_enabled = 0;
  for (long slice = 0;; slice++) {
    if (reset_wanted) reset_wanted = 0, avr_reset(avr);
    for (avr_cycle_count_t end = avr->cycle + SLICE; avr->cycle < end;)
      if (avr_run(avr) >= cpu_Done) return 1;

    uint8_t byte;
    if (slice % 2 && read(pty, &byte, 1) == 1) {  // slower than the UART takes them, so that its queue never fills
      avr_raise_irq(uart + UART_IRQ_INPUT, byte);
      if (!byte) fprintf(record, "%.1f delimiter 0\n", slice * dt * 1e3);
    }

    double enable = avr->data[TCCR1A] & 0x80 ? avr->data[OCR1AL] / 255.0 : avr->data[PORTB] >> 1 & 1;
    double duty = enable * ((avr->data[PORTD] >> 7) - (avr->data[PORTB] & 1));
    if (duty != last_duty || (enable > 0) != was_enabled)
      fprintf(record, "%.1f %s %.3f\n", slice * dt * 1e3, duty ? "duty" : enable ? "brake" : "coast", duty);
    last_duty = duty, was_enabled = enable > 0;

    double torque = enable ? duty - speed / 30 : 0;
    speed += (30 * torque - 0.1 * speed) * dt / 0.1;
    position += speed * dt;
    avr_raise_irq(sense, fabs(torque) * 2.0 * 0.5 * 1000);  // 2 A at stall, through 0.5 ohms, in mV
    long target = floor(position * 1200 / (2 * M_PI));
    count += (target > count) - (target < count);
    int a = (count + 1) >> 1 & 1, b = count >> 1 & 1;
    avr_ioctl(avr, AVR_IOCTL_IOPORT_SET_EXTERNAL('D'), &(avr_ioport_external_t){'D', 0x0C, a << 2 | b << 3});
    avr_raise_irq(pins + 2, a);
    avr_raise_irq(pins + 3, b);

    double ahead = origin + slice * dt - wall_seconds();
    if (ahead > 5e-4) usleep(ahead * 1e6);
    if (ahead < -0.01) origin -= ahead;  // on a busy machine the board runs slow; it never races to catch up
  }
}
